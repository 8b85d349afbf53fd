#include "search/experience.hpp"

#include <algorithm>
#include <cmath>
#include <future>

namespace tilehound::search {
namespace {

constexpr int kRecordedGroup = 32;
// Under Aggregate::kWorst, an example on which the policy loses 10% is taken six times as often.
constexpr double kFocus = 50;

// What the policy's draws lose against the fastest action that was measured, in the logarithm.
double regret(const Episode& episode) {
  const std::vector<Action>& actions = episode.example->actions;
  double best = 1e12;
  for (const Action& action : actions) best = action.us > 0 ? std::min(best, *action.us) : best;
  const Group& group = episode.groups.at(0);
  const Draw& likeliest = *std::ranges::max_element(group.draws, {}, &Draw::log_probability);
  const double us = actions[group.menu[likeliest.choice]].us.value();
  return us > 0 ? std::log(us / best) : 1;
}

}  // namespace

void Experience::add(Example example) {
  if (example.menus.empty() || example.weight == 0) return;
  chances_.push_back(example.weight);
  examples_.push_back(std::move(example));
}

Optimiser& Experience::optimiser(size_t member) {
  return optimisers_.try_emplace(member, member).first->second;
}

void Experience::learn(policy::Policy& policy, size_t member, std::span<const Episode> episodes,
                       double rate) {
  optimiser(member).update(policy, episodes, rate);
  policy.steps += episodes.empty() ? 0 : 1;
}

void Experience::train_step(policy::Policy& policy, double rate, std::mt19937& random) {
  if (examples_.empty()) return;
  const std::discrete_distribution<size_t> by_chance(chances_.begin(), chances_.end());
  const auto train_member = [&](Optimiser* own, std::mt19937::result_type seed) {
    std::mt19937 own_random(seed);
    std::discrete_distribution<size_t> choose = by_chance;
    std::vector<Episode> episodes;
    for (size_t i = 0; i < kBatchSize; ++i) {
      const Example& example = examples_[choose(own_random)];
      score(episodes.emplace_back(rollout(policy, own->member(), example, kRecordedGroup, own_random)));
    }
    own->update(policy, episodes, rate);
    return episodes;
  };

  std::vector<std::future<std::vector<Episode>>> batches;
  for (size_t member = 0; member < policy.members(); ++member) {
    batches.push_back(std::async(member == 0 ? std::launch::deferred : std::launch::async, train_member,
                                 &optimiser(member), random()));
  }
  for (auto& batch : batches) {
    for (const Episode& episode : batch.get()) {
      if (aggregate_ != Aggregate::kWorst) continue;
      chances_[episode.example - examples_.data()] = episode.example->weight * (1 + kFocus * regret(episode));
    }
  }
  ++policy.steps;
}

}  // namespace tilehound::search
