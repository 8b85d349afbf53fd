// How long a first guess should take, and how sure the policy is of that.
#pragma once

#include <optional>
#include <span>

#include "ops/problem.hpp"
#include "policy/policy.hpp"

namespace tilehound::policy {

// Nine times in ten, the true time lies between us / (1 + margin) and us * (1 + margin).
struct Estimate {
  double us = 0;
  double margin = 0;
  // Over the stock kernel. Each holds nine times in ten. 0 where that was not learnt or not tested.
  double least_speedup = 0;
  double most_speedup = 0;
};

// Quick, and false wherever estimate() gives nothing for the GPU model or the domain.
bool has_accuracy(const Policy& policy, const Problem& problem, const Target& target);

// Nothing unless the policy's accuracy was measured on this GPU model, on problems like this one.
std::optional<Estimate> estimate(const Policy& policy, const Problem& problem, const Target& target,
                                 const Config& first_guess);

// A first guess that was timed.
struct Observation {
  const Problem* problem = nullptr;
  const Target* target = nullptr;
  Candidate guess;  // With the policy's time.
  double measured_us = 0;
  double expected_stock_us = 0;  // 0 if unknown, as is the next.
  double measured_stock_us = 0;
};

// One for each GPU model and domain that has enough observations.
std::vector<Accuracy> accuracies_of(std::span<const Observation> observations);

}  // namespace tilehound::policy
