// Examples whose times are all known, from which a policy's members learn side by side.
#pragma once

#include "search/grpo.hpp"
#include "search/reward.hpp"

namespace tilehound::search {

// Each example is taken as often as its weight says.
class Experience {
 public:
  static constexpr size_t kBatchSize = 16;

  explicit Experience(Aggregate aggregate) : aggregate_(aggregate) {}

  void add(Example example);
  size_t size() const { return examples_.size(); }

  // Each member learns from a batch of its own, on a thread of its own.
  void train_step(policy::Policy& policy, double rate, std::mt19937& random);

  // For episodes from elsewhere, which this member drew.
  void learn(policy::Policy& policy, size_t member, std::span<const Episode> episodes, double rate);

 private:
  Optimiser& optimiser(size_t member);

  Aggregate aggregate_;
  std::vector<Example> examples_;
  std::vector<double> chances_;
  std::map<size_t, Optimiser> optimisers_;  // By member.
};

}  // namespace tilehound::search
