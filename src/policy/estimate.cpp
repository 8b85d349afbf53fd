#include "policy/estimate.hpp"

#include <algorithm>
#include <cmath>
#include <tuple>

#include "base/format.hpp"
#include "ops/operation.hpp"
#include "policy/advisor.hpp"

namespace tilehound::policy {
namespace {

constexpr size_t kLeastObservations = 20;
// How far a size or a time may lie outside those observed, in doublings. A flag that is set is 1 from one
// that is not.
constexpr float kSlack = 0.9F;

// Types of one width are alike, and the domain has the width.
std::vector<NamedValue> circumstances(const Problem& problem, double predicted_us) {
  std::vector<NamedValue> found = field_values(problem);
  std::erase_if(found, [](const NamedValue& each) { return each.first.find("dtype=") != std::string::npos; });
  found.emplace_back("predicted_us", std::log2(static_cast<float>(predicted_us)));
  return found;
}

auto key_of(const Problem& problem, const Target& target) {
  return std::tuple(target.device.name, std::string(problem.operation().name), domain_of(problem, target));
}

// The rank counts the problem to come as one more, so that few observations make a wide margin.
size_t ninth_decile(size_t count) { return (9 * (count + 1) - 1) / 10; }

std::pair<double, double> speedup_errors(const std::vector<const Observation*>& alike) {
  std::vector<double> errors;
  for (const Observation* each : alike) {
    if (each->expected_stock_us == 0 || each->measured_stock_us == 0) continue;
    errors.push_back(each->measured_stock_us / each->measured_us /
                     (each->expected_stock_us / each->guess.predicted_us));
  }
  if (errors.size() < kLeastObservations) return {};
  std::ranges::sort(errors);
  const size_t high = ninth_decile(errors.size());
  return {errors[errors.size() - 1 - high], errors[high]};
}

Accuracy accuracy_of(const std::vector<const Observation*>& alike) {
  Accuracy accuracy{.problems = static_cast<int>(alike.size())};
  std::tie(accuracy.gpu, accuracy.operation, accuracy.domain) = key_of(*alike[0]->problem, *alike[0]->target);
  std::vector<double> errors;
  for (const Observation* each : alike) {
    errors.push_back(std::log(each->measured_us / each->guess.predicted_us));
    for (const auto& [name, value] : circumstances(*each->problem, each->guess.predicted_us)) {
      auto& [least, most] = accuracy.ranges.try_emplace(name, value, value).first->second;
      least = std::min(least, value);
      most = std::max(most, value);
    }
  }
  std::ranges::sort(errors);
  const double median = errors[errors.size() / 2];
  for (double& error : errors) error = std::abs(error - median);
  std::ranges::sort(errors);
  accuracy.bias = std::exp(median);
  accuracy.margin = std::expm1(errors.at(ninth_decile(errors.size())));
  accuracy.speedup_errors = speedup_errors(alike);
  return accuracy;
}

const Accuracy* accuracy_for(const Policy& policy, const Problem& problem, const Target& target) {
  const auto found = std::ranges::find(policy.accuracies, key_of(problem, target), [](const Accuracy& each) {
    return std::tuple(each.gpu, each.operation, each.domain);
  });
  return found == policy.accuracies.end() ? nullptr : &*found;
}

}  // namespace

bool has_accuracy(const Policy& policy, const Problem& problem, const Target& target) {
  return accuracy_for(policy, problem, target) != nullptr;
}

std::optional<Estimate> estimate(const Policy& policy, const Problem& problem, const Target& target,
                                 const Config& first_guess) {
  const Accuracy* const accuracy = accuracy_for(policy, problem, target);
  if (accuracy == nullptr || !problem.is_tunable() || !problem.cannot_implement(target, first_guess).empty())
    return std::nullopt;
  Advisor advisor(policy, problem, target);
  const double us = advisor.time_of(first_guess);
  if (us == 0) return std::nullopt;
  for (const auto& [name, value] : circumstances(problem, us)) {
    const auto range = accuracy->ranges.find(name);
    if (range == accuracy->ranges.end() || value < range->second.first - kSlack ||
        value > range->second.second + kSlack)
      return std::nullopt;
  }
  const double speedup = advisor.stock_us() / us;
  const auto [low, high] = accuracy->speedup_errors;
  return Estimate{us * accuracy->bias, accuracy->margin, speedup * low, speedup * high};
}

std::vector<Accuracy> accuracies_of(std::span<const Observation> observations) {
  std::map<std::tuple<std::string, std::string, std::string>, std::vector<const Observation*>> groups;
  for (const Observation& each : observations) groups[key_of(*each.problem, *each.target)].push_back(&each);
  std::vector<Accuracy> found;
  for (const auto& [key, alike] : groups) {
    if (alike.size() >= kLeastObservations) found.push_back(accuracy_of(alike));
  }
  return found;
}

}  // namespace tilehound::policy
