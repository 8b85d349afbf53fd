#include "search/pace.hpp"

#include <algorithm>
#include <cmath>

namespace tilehound::search {
namespace {

// A run starts with an empty kernel cache and its heaviest problems. Its first rate is no reason to skimp on
// those, so nothing narrows during this share of the budget.
constexpr double kWarmUpShare = 0.2;

}  // namespace

Pace::Pace(const std::vector<double>& costs, int candidates, std::optional<Seconds> budget,
           const std::vector<double>& gains)
    : candidates_(candidates), budget_(budget) {
  // What a search still misses falls about as 1 / width, so widths should go as the root of gain over cost.
  for (size_t i = 0; i < costs.size(); ++i) {
    shares_.push_back({.cost = costs[i], .claim = gains.empty() ? costs[i] : std::sqrt(gains[i] * costs[i])});
    unfinished_.cost += costs[i];
    unfinished_.claim += shares_[i].claim;
  }
}

void Pace::advance(size_t problem, size_t steps) {
  const double work = shares_[problem].cost * static_cast<double>(steps);
  shares_[problem].spent += work;
  unfinished_.spent += work;
  spent_ += work;
}

void Pace::finish(size_t problem) {
  advance(problem, kJudgingSteps);
  unfinished_.cost -= shares_[problem].cost;
  unfinished_.spent -= shares_[problem].spent;
  unfinished_.claim -= shares_[problem].claim;
  ++finished_;
}

int Pace::width(Seconds elapsed, size_t problem) const {
  if (!budget_ || elapsed < *budget_ * kWarmUpShare || finished_ == shares_.size()) return candidates_;
  const double affordable = spent_ * ((*budget_ - elapsed) / elapsed);
  const double steps = (affordable + unfinished_.spent) / unfinished_.cost - kJudgingSteps;
  if (steps >= candidates_) return candidates_;
  const Share& own = shares_[problem];
  const double favour =
      unfinished_.claim > 0 ? own.claim * unfinished_.cost / (own.cost * unfinished_.claim) : 1;
  return static_cast<int>(std::clamp<double>(steps * favour, std::min(kNarrowest, candidates_), candidates_));
}

std::optional<Seconds> Pace::time_left(Seconds elapsed) const {
  if (spent_ == 0) return std::nullopt;
  const double work = unfinished_.cost * (candidates_ + kJudgingSteps) - unfinished_.spent;
  Seconds left = elapsed * (work / spent_);
  if (budget_) left = std::min(left, *budget_ - elapsed);
  return std::max(left, Seconds{0});
}

}  // namespace tilehound::search
