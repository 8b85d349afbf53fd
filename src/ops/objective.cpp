#include "ops/objective.hpp"

#include <charconv>
#include <vector>

#include "base/error.hpp"
#include "base/files.hpp"
#include "ops/fields.hpp"

namespace tilehound {
namespace {

int option_or_variable(int value, const char* name, const char* variable, int most) {
  if (const std::string text = environment(variable); value == 0 && !text.empty()) {
    name = variable;
    value = parse_number<int>(name, text);
  }
  if (value < 0 || value > most) fail(Cause::kBadInput, "{} is {}; expected 0 to {}", name, value, most);
  return value;
}

// False if `name` is no penalty or limit.
bool set_toll(Objective& objective, std::string_view name, std::string_view text) {
  for (const Resource& resource : kResources) {
    const bool is_penalty = name == formatted("penalty_{}", resource.name);
    if (!is_penalty && name != formatted("limit_{}", resource.name)) continue;
    Usage& tolls = is_penalty ? objective.penalties : objective.limits;
    const auto [end, error] = std::from_chars(text.begin(), text.end(), tolls.*resource.member);
    if (error != std::errc{} || end != text.end())
      fail(Cause::kBadInput, "{} is \"{}\"; expected a number", name, text);
    return true;
  }
  return false;
}

}  // namespace

double penalty_factor(const Objective& objective, const Usage& usage) {
  double factor = 1;
  for (const auto& [name, member, least] : kResources)
    factor += objective.penalties.*member * (usage.*member - least);
  return factor;
}

std::string excess(const Objective& objective, const Usage& usage) {
  for (const auto& [name, member, least] : kResources) {
    if (usage.*member <= objective.limits.*member) continue;
    return formatted("its {} is {:.3g}, and the reward's limit is {}", name, usage.*member,
                     objective.limits.*member);
  }
  return "";
}

std::string reward_settings(const Objective& objective) {
  std::vector<std::string> settings;
  if (objective.warm) settings.emplace_back("warm=1");
  for (const auto& [name, member, least] : kResources) {
    const double penalty = objective.penalties.*member;
    const double limit = objective.limits.*member;
    if (penalty > 0) settings.push_back(formatted("penalty_{}={}", name, penalty));
    if (limit != kNoLimit) settings.push_back(formatted("limit_{}={}", name, limit));
  }
  return join(settings, ",");
}

std::string_view to_string(Mode mode) {
  switch (mode) {
    case Mode::kMixed:
      return "mixed";
    case Mode::kOffline:
      return "offline";
    case Mode::kServer:
      return "server";
  }
  return "";
}

Mode parse_mode(std::string_view text) {
  for (const Mode mode : {Mode::kMixed, Mode::kOffline, Mode::kServer}) {
    if (text == to_string(mode)) return mode;
  }
  fail(Cause::kBadInput, "the mode is \"{}\"; expected mixed, offline or server", text);
}

std::string to_string(const Objective& objective) {
  std::vector<std::string> settings;
  if (objective.mode == Mode::kServer) settings.push_back(formatted("gap_us={}", objective.gap_us));
  if (objective.constraints.sms > 0) settings.push_back(formatted("sms={}", objective.constraints.sms));
  if (objective.constraints.batch_invariant) settings.emplace_back("batch_invariant=1");
  if (std::string more = reward_settings(objective); !more.empty()) settings.push_back(std::move(more));
  return formatted("{}{}{}", to_string(objective.mode), settings.empty() ? "" : ":", join(settings, ","));
}

Objective parse_objective(std::string_view text) {
  const Record record = parse_record(text);
  Objective objective{.mode = parse_mode(record.name)};
  for (const auto& [name, value] : parse_assignments(record.rest)) {
    if (name == "gap_us") {
      objective.gap_us = parse_number<int>(name, value);
    } else if (name == "sms") {
      objective.constraints.sms = parse_number<int>(name, value);
    } else if (name == "batch_invariant") {
      objective.constraints.batch_invariant = parse_number<int>(name, value) != 0;
    } else if (name == "warm") {
      objective.warm = parse_number<int>(name, value) != 0;
    } else if (!set_toll(objective, name, value)) {
      fail(Cause::kBadInput, "an objective has no setting \"{}\"", name);
    }
  }
  return objective;
}

std::string describe(const Constraints& constraints) {
  std::vector<std::string> parts;
  if (constraints.sms > 0)
    parts.push_back(formatted("at most {} SM{}", constraints.sms, constraints.sms == 1 ? "" : "s"));
  if (constraints.batch_invariant) parts.emplace_back("batch-invariant");
  return parts.empty() ? "no constraints" : join(parts, ", ");
}

Constraints serving_constraints(int sms, int batch_invariant) {
  return {option_or_variable(sms, "sms", kSmsVariable, kMostSms),
          option_or_variable(batch_invariant, "batch_invariant", kBatchInvariantVariable, 1) > 0};
}

}  // namespace tilehound
