#include "policy/shipped.hpp"

#include <algorithm>

#include "base/error.hpp"

namespace tilehound::policy {
namespace {

std::string line_start(const Problem& problem, const Objective& objective) {
  return formatted("{} {} ", problem.text(), to_string(objective));
}

// The first line that is not less than `wanted`, by bisection, so that a table needs no parsing.
std::string_view first_line_from(std::string_view table, std::string_view wanted) {
  std::string_view found;
  while (!table.empty()) {
    const size_t end = std::min(table.find('\n', table.size() / 2), table.size());
    const size_t start = table.substr(0, end).rfind('\n') + 1;
    if (const std::string_view line = table.substr(start, end - start); line < wanted) {
      table.remove_prefix(std::min(end + 1, table.size()));
    } else {
      found = line;
      table = table.substr(0, start);
    }
  }
  return found;
}

}  // namespace

const Policy& shipped_policy() {
  static const auto* const policy = [] {
    auto* shipped = new Policy(parse_policy(shipped_file("policy.json"), "the shipped policy"));
    shipped->accuracies = parse_accuracies(shipped_file("accuracy.json"));
    return shipped;
  }();
  return *policy;
}

const ServingPolicy& serving_policy() {
  static const auto* const serving = [] {
    builtin_families();  // The first ranking would otherwise pay for reading them.
    try {
      return new ServingPolicy{default_policy()};
    } catch (const Error& error) {
      return new ServingPolicy{shipped_policy(),
                               formatted("the shipped policy is used, as {}", error.what())};
    }
  }();
  return *serving;
}

std::string winner_line(const Problem& problem, const Objective& objective, const Config& config) {
  return line_start(problem, objective) + to_string(config) + "\n";
}

std::string table_name(const gpu::Device& device) {
  for (const std::string& name : gpu::device_names()) {
    if (gpu::find_named_device(name)->name == device.name) return name + ".txt";
  }
  return "unnamed.txt";
}

std::optional<Config> look_up(std::string_view table, const Problem& problem, const Target& target) {
  const std::string start = line_start(problem, target.objective);
  const std::string_view line = first_line_from(table, start);
  if (!line.starts_with(start)) return std::nullopt;
  try {
    Config config = parse_config(line.substr(start.size()));
    if (problem.cannot_implement(target, config).empty()) return config;
  } catch (const Error&) {
    // The family has changed since the table was made.
  }
  return std::nullopt;
}

std::optional<Config> shipped_winner(const Problem& problem, const Target& target) {
  std::string_view table = shipped_file(table_name(target.device));
  // The H100 and the H200 are one chip with different memory, so either's table is a good start for the
  // other.
  if (table.empty() && table_name(target.device) == "h100.txt") table = shipped_file("h200.txt");
  if (table.empty() && table_name(target.device) == "h200.txt") table = shipped_file("h100.txt");
  return look_up(table, problem, target);
}

std::vector<Candidate> first_choices(const Policy& policy, const Problem& problem, const Target& target,
                                     size_t count, const Advisor::Filter& allowed) {
  Advisor advisor(policy, problem, target);
  const std::optional<Config> winner = count > 0 ? shipped_winner(problem, target) : std::nullopt;
  if (!winner || (allowed && !allowed(*winner))) return advisor.rank(count, allowed);

  std::vector<Candidate> choices{{*winner, advisor.time_of(*winner)}};
  if (count == 1) return choices;
  for (Candidate& next : advisor.rank(count, allowed)) {
    if (next.config != *winner && choices.size() < count) choices.push_back(std::move(next));
  }
  return choices;
}

}  // namespace tilehound::policy
