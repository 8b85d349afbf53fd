#include "quality.hpp"

#include <algorithm>
#include <cmath>

#include "base/error.hpp"
#include "search/replay.hpp"

namespace tilehound::search {
namespace {

struct Attempt {
  History history;
  std::vector<Config> reserves;
};

Quality quality_of(const std::function<Attempt(const Sheet&)>& search, const Table& table) {
  double log_sum = 0;
  double problems = 0;
  double worst = kNoLimit;
  double tried = 0;
  double recorded = 0;
  for (const Sheet& sheet : table.sheets) {
    const auto [history, reserves] = search(sheet);
    for (const History::Entry& entry : history.entries()) {
      ++tried;
      recorded += sheet.find(entry.config) != nullptr ? 1 : 0;
    }
    const std::vector<History::Entry> fastest_first = history.fastest_first();
    const auto reserve =
        std::ranges::find_if(reserves, [&](const Config& each) { return sheet.has_time_of(each); });
    if (fastest_first.empty() && reserve == reserves.end()) continue;
    const double share =
        sheet.best_us() / sheet.find(fastest_first.empty() ? *reserve : fastest_first[0].config)->truest_us();
    log_sum += std::log(share);
    worst = std::min(worst, share);
    ++problems;
  }
  if (problems == 0) fail(Cause::kBadInput, "the table has none of the configs that were tried");
  return {std::exp(log_sum / problems), recorded / tried, worst};
}

}  // namespace

std::vector<Config> next_round(const Strategy& strategy, const Sheet& sheet, const History& history,
                               int round, int width) {
  const size_t quota = quota_after(round, width);
  std::vector<Config> configs;
  if (history.size() >= quota) return configs;
  for (const auto& [config, us] : strategy.propose({*sheet.problem, sheet.target, history, round, quota})) {
    const bool is_new = !history.has(config) && std::ranges::count(configs, config) == 0;
    if (is_new && history.size() + configs.size() < quota) configs.push_back(config);
  }
  return configs;
}

Quality replayed_quality(const Strategy& strategy, const Table& table, int width) {
  constexpr int kReserves = 64;
  const auto search = [&](const Sheet& sheet) {
    Attempt attempt;
    for (int round = 0; round < kRounds; ++round) {
      for (const Config& config : next_round(strategy, sheet, attempt.history, round, width)) {
        attempt.history.record(config, recorded_verdict(sheet.find(config)));
      }
    }
    if (attempt.history.fastest_first().empty())
      attempt.reserves = next_round(strategy, sheet, {}, 0, kReserves);
    return attempt;
  };
  return quality_of(search, table);
}

Quality replayed_quality(const std::function<std::vector<Config>(const Sheet&)>& list, const Table& table,
                         int width) {
  const auto search = [&](const Sheet& sheet) {
    Attempt attempt{.reserves = list(sheet)};
    for (int i = 0; i < width && i < std::ssize(attempt.reserves); ++i) {
      attempt.history.record(attempt.reserves[i], recorded_verdict(sheet.find(attempt.reserves[i])));
    }
    return attempt;
  };
  return quality_of(search, table);
}

}  // namespace tilehound::search
