#include "ops/result.hpp"

#include <algorithm>
#include <array>

#include "base/error.hpp"

namespace tilehound {
namespace {

constexpr std::array<std::string_view, 6> kOutcomeNames = {"timed",      "unfit", "wrong",
                                                           "impossible", "fault", "timeout"};

}  // namespace

std::string_view to_string(Outcome outcome) { return kOutcomeNames.at(static_cast<size_t>(outcome)); }

Outcome parse_outcome(std::string_view text) {
  const auto* const found = std::ranges::find(kOutcomeNames, text);
  if (found == kOutcomeNames.end()) fail(Cause::kBadInput, "\"{}\" is not an outcome", text);
  return static_cast<Outcome>(found - kOutcomeNames.begin());
}

const Baseline* best_baseline(const Comparison& comparison) {
  if (comparison.baselines.empty()) return nullptr;
  return &*std::ranges::min_element(comparison.baselines, {}, &Baseline::us);
}

double speedup(const Comparison& comparison) {
  const Baseline* best = best_baseline(comparison);
  return best == nullptr ? 0 : best->us / comparison.us;
}

}  // namespace tilehound
