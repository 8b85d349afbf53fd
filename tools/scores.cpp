#include "scores.hpp"

#include <algorithm>
#include <cmath>
#include <set>

#include "base/error.hpp"
#include "base/files.hpp"
#include "policy/shipped.hpp"
#include "quality.hpp"
#include "search/train.hpp"

namespace tilehound::search {
namespace {

namespace fs = std::filesystem;

struct HeldOut {
  std::string name;
  Table table;
  // Of the estimates for its first guesses.
  double estimates = 0;
  double margins = 0;
  double within = 0;
};

// Each estimate is tested with accuracies that its own time had no part in.
std::vector<policy::Accuracy> test_estimates(policy::Policy policy, std::vector<HeldOut>& tables) {
  constexpr size_t kFolds = 10;
  std::vector<policy::Observation> all;
  std::vector<HeldOut*> owners;
  for (HeldOut& each : tables) {
    std::ranges::move(observe_first_guesses(policy, each.table), std::back_inserter(all));
    owners.resize(all.size(), &each);
  }
  for (size_t fold = 0; fold < kFolds; ++fold) {
    std::vector<policy::Observation> others;
    for (size_t i = 0; i < all.size(); ++i) {
      if (i % kFolds != fold) others.push_back(all[i]);
    }
    policy.accuracies = policy::accuracies_of(others);
    for (size_t i = fold; i < all.size(); i += kFolds) {
      const auto estimate = policy::estimate(policy, *all[i].problem, *all[i].target, all[i].guess.config);
      if (!estimate) continue;
      ++owners[i]->estimates;
      owners[i]->margins += estimate->margin;
      const double error = std::abs(std::log(all[i].measured_us / estimate->us));
      owners[i]->within += error <= std::log1p(estimate->margin) ? 1 : 0;
    }
  }
  return policy::accuracies_of(all);
}

std::string score_row(const HeldOut& held_out, const Strategy& by_policy) {
  const Table& table = held_out.table;
  std::vector<size_t> widths = mapped(table.sheets, [](const Sheet& sheet) { return sheet.timings.size(); });
  std::ranges::sort(widths);
  const Quality first = replayed_quality(by_policy, table, 1);
  const std::string estimates = held_out.estimates == 0
                                    ? ","
                                    : formatted("{:.3f},{:.3f}", held_out.margins / held_out.estimates,
                                                held_out.within / held_out.estimates);
  return formatted("{},{},{},{:.4f},{:.4f},{:.4f},{:.3f},{:.3f},{},{}\n", held_out.name, widths.size(),
                   widths[widths.size() / 2], replayed_quality(Strategy{Method::kModel}, table, 1).share,
                   first.share, replayed_quality(by_policy, table, 8).share, first.worst, first.recorded,
                   held_out.estimates, estimates);
}

// By their starts.
std::map<std::string, std::string> lines_that_run(const fs::path& path, const gpu::Device& device) {
  std::map<std::string, std::string> lines;
  const std::string text = fs::exists(path) ? read_file(path) : "";
  for (const std::string_view line : split(text, '\n')) {
    const std::vector<std::string_view> words = split(line, ' ');
    if (words.size() != 3) continue;
    if (policy::look_up(line, *parse_problem(words[0]), {device, parse_objective(words[1])}))
      lines[std::string(line.substr(0, line.rfind(' ') + 1))] = std::string(line) + "\n";
  }
  return lines;
}

}  // namespace

std::vector<fs::path> table_files(const fs::path& data, Use use) {
  std::vector<fs::path> found;
  for (const fs::path& path : fs::recursive_directory_iterator(data / "search")) {
    const std::string name = path.filename();
    const bool held_out = name == "wide.json.gz" || name.ends_with("held-out.json.gz");
    if (name.ends_with(".json.gz") && held_out == (use == Use::kHeldOut)) found.push_back(path);
  }
  std::ranges::sort(found);
  return found;
}

Table read_practice(const fs::path& data) {
  std::set<std::string> held_out;
  for (const fs::path& path : table_files(data, Use::kHeldOut)) {
    for (const Sheet& sheet : read_table(path).sheets) held_out.insert(sheet.problem->text());
  }
  Table all;
  for (const fs::path& path : table_files(data, Use::kPractice)) {
    for (Sheet& sheet : read_table(path).sheets) {
      if (!held_out.contains(sheet.problem->text())) all.sheets.push_back(std::move(sheet));
    }
  }
  return all;
}

std::string score_tables(const fs::path& data, policy::Policy& policy) {
  std::vector<HeldOut> tables;
  for (const fs::path& path : table_files(data, Use::kHeldOut)) {
    Table table = read_table(path);
    std::erase_if(table.sheets, [](const Sheet& sheet) { return !sheet.winner; });
    if (!table.sheets.empty()) tables.push_back({path.lexically_relative(data / "search"), std::move(table)});
  }
  policy.accuracies = test_estimates(policy, tables);

  const Strategy by_policy{Method::kPolicy, std::make_shared<policy::Policy>(policy)};
  return "table,problems,timed,model,first_guess,best_of_8,worst,recorded,estimated,margin,within\n" +
         join(tables, "", [&](const HeldOut& each) { return score_row(each, by_policy); });
}

std::string write_scores(const fs::path& data, policy::Policy policy) {
  std::string rows = score_tables(data, policy);
  write_file_atomically(data / "search/scores.csv", rows);
  write_file_atomically(data / "shipped/accuracy.json", to_json(policy.accuracies));
  return rows;
}

size_t ship_winners(const fs::path& folder, const std::vector<db::Winner>& winners) {
  std::map<fs::path, std::map<std::string, std::string>> files;
  size_t taken = 0;
  for (const db::Winner& winner : winners) {
    const gpu::Device* device = gpu::find_named_device(winner.key.gpu);
    const std::optional<Config> config = known_config(winner.config);
    if (device == nullptr || !config || winner.candidates == 0) continue;
    const fs::path path = folder / policy::table_name(*device);
    if (!files.contains(path)) files[path] = lines_that_run(path, *device);
    const std::string line = policy::winner_line(*parse_problem(winner.key.problem),
                                                 parse_objective(winner.key.objective), *config);
    files[path][line.substr(0, line.rfind(' ') + 1)] = line;
    ++taken;
  }
  for (const auto& [path, lines] : files)
    write_file_atomically(path, join(lines, "", [](const auto& each) { return each.second; }));
  return taken;
}

}  // namespace tilehound::search
