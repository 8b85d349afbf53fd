#include "runtime/catalog.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <tuple>
#include <utility>

namespace tilehound::runtime {
namespace {

auto tuned_key(const Tuned& tuned) { return std::pair(tuned.signature.series, tuned.signature.tokens); }

// A winner is fast near where it was measured: down to half of its tokens, or to 1 if they all fit the
// smallest tile.
bool in_range(int64_t tokens, int64_t tuned) { return tuned <= 16 || 2 * tokens >= tuned; }

// In doublings, summed over the sizes.
double distance_between(const Signature& left, const Signature& right) {
  const auto apart = [](int64_t a, int64_t b) {
    return std::abs(std::log2(static_cast<double>(a + 1) / static_cast<double>(b + 1)));
  };
  return std::inner_product(left.sizes.begin(), left.sizes.end(), right.sizes.begin(), 0.0, std::plus{},
                            apart);
}

// The one meaning of "slower than the baseline": by more than the noise.
bool is_slower_than(const Baseline* baseline, const Comparison& comparison) {
  return baseline != nullptr && baseline->us * (1 + comparison.noise) < comparison.us;
}

// At a smaller M the own kernel takes at most its tuned time, and cuBLAS at least its tuned time scaled by
// the hardware limits. The limit grows with M, so those at which the own kernel stays level are found by
// bisection.
int64_t fewest_supported_tokens(const Problem& problem, double lead, const gpu::Device& device) {
  const double tuned_limit_us = limit_us(problem, device);
  int64_t unsupported = 0;
  int64_t supported = problem.tokens();
  while (supported - unsupported > 1) {
    const int64_t m = std::midpoint(unsupported, supported);
    const bool level = lead * limit_us(*problem.with_tokens(m), device) >= tuned_limit_us;
    (level ? supported : unsupported) = m;
  }
  return supported;
}

void warn_if_stale(const db::Winner& winner, const std::string& driver_version, Warnings& warnings) {
  if (winner.provenance.versions.driver != driver_version) {
    warnings.once(
        formatted("some kernels were tuned with driver {}, and this is {}; they are used, but tune again "
                  "to be sure that they are the fastest",
                  winner.provenance.versions.driver, driver_version));
  }
  for (const Family* family : builtin_families()) {
    if (winner.config.starts_with(family->name + ":") && winner.source_hash != family->headers->hash) {
      warnings.once(
          formatted("some {} kernels were built from another version of their source; they are used, but "
                    "lack this version's fixes of results and of speed, so tune again",
                    family->name));
    }
  }
}

}  // namespace

Catalog::Catalog(const db::Snapshot& snapshot, const gpu::Device& device, const Settings& settings,
                 Warnings& warnings)
    : device_(device), constraints_(settings.constraints) {
  // A newer tilehound may have stored operations, types or launch descriptions that this one does not know.
  auto attempt = [&, warned = false](const auto& add) mutable {
    try {
      add();
    } catch (const Error& error) {
      if (!std::exchange(warned, true)) {
        warnings.once(formatted("some stored kernels are not used ({}); upgrade tilehound, or tune again",
                                error.what()));
      }
    }
  };

  // All is prepared here, because a call may be inside a capture, where a vendor's library cannot start up.
  std::map<const Operation*, VendorFactory> vendors;
  const auto vendor_solution = [&](const Problem& problem,
                                   const db::Winner& winner) -> std::unique_ptr<VendorSolution> {
    const Operation& operation = problem.operation();
    const Baseline* best = best_baseline(winner.comparison);
    if (!settings.vendor || operation.open_vendor == nullptr || !is_slower_than(best, winner.comparison))
      return nullptr;
    if (!vendors.contains(&operation)) vendors[&operation] = operation.open_vendor();
    const std::string& version = winner.provenance.versions.vendor;
    try {
      return vendors[&operation](problem, best->recipe, version);
    } catch (const Error& error) {
      warnings.once(
          formatted("{} won some problems, but tilehound's own kernels run them: {}", version, error.what()));
      return nullptr;
    }
  };

  std::optional<Constraints> other_constraints;
  for (const db::Winner& winner : snapshot.winners) {
    attempt([&] {
      const ProblemPtr problem = parse_problem(winner.key.problem);
      const Objective objective = parse_objective(winner.key.objective);
      if (objective.constraints != constraints_) {
        other_constraints = objective.constraints;
        return;
      }
      const Comparison& comparison = winner.comparison;
      const Baseline* untuned = untuned_baseline(problem->operation(), comparison);
      const double speedup = untuned != nullptr ? untuned->us / comparison.us : 0;
      winners_.push_back(
          {.signature = problem->signature(),
           .mode = objective.mode,
           .binary = add_binary(*problem, winner.config, snapshot.cubins.at(winner.cubin_hash)),
           .vendor = vendor_solution(*problem, winner),
           .speedup = speedup,
           .noise = comparison.noise,
           .slower = is_slower_than(untuned, comparison),
           .fewest_supported_tokens =
               fewest_supported_tokens(*problem, speedup * (1 + comparison.noise), device)});
      warn_if_stale(winner, settings.driver_version, warnings);
    });
  }
  if (winners_.empty() && other_constraints) {
    warnings.once(
        formatted("the winners were tuned under other constraints ({}) than these ({}), and are not used",
                  describe(*other_constraints), describe(constraints_)));
  }
  for (const db::GeneralKernel& kernel : snapshot.general) {
    attempt([&] {
      general_.push_back(add_binary(*parse_problem(kernel.key.problem), kernel.config, kernel.cubin));
    });
  }
  std::ranges::stable_sort(winners_, {}, [&](const Tuned& tuned) {
    return std::tuple(tuned_key(tuned), tuned.mode != settings.preferred, tuned.mode);
  });
}

const Binary* Catalog::add_binary(const Problem& problem, const std::string& config,
                                  const jit::CubinPtr& cubin) {
  return &binaries_.try_emplace(cubin->hash + config, problem.operation(), config, cubin).first->second;
}

std::span<const Tuned> Catalog::covering(const Signature& signature) const {
  const auto first =
      std::ranges::lower_bound(winners_, std::pair(signature.series, signature.tokens), {}, tuned_key);
  if (first == winners_.end() || first->signature.series != signature.series ||
      !in_range(signature.tokens, first->signature.tokens)) {
    return {};
  }
  return {first, std::find_if(first, winners_.end(),
                              [&](const Tuned& next) { return tuned_key(next) != tuned_key(*first); })};
}

bool Catalog::has_series(const Signature& signature) const {
  return std::ranges::binary_search(winners_, signature.series, {},
                                    [](const Tuned& tuned) { return tuned.signature.series; });
}

const Binary* Catalog::stand_in(const Call& call, const Demands& demands) const {
  const Signature signature = call.problem().signature();
  const Binary* nearest = nullptr;
  double least = std::numeric_limits<double>::infinity();
  for (const Tuned& tuned : winners_) {
    if (!tuned.binary->can_run(call, demands, device_)) continue;
    if (const double distance = distance_between(tuned.signature, signature); distance < least) {
      least = distance;
      nearest = tuned.binary;
    }
  }
  if (nearest != nullptr) return nearest;
  const auto general = std::ranges::find_if(
      general_, [&](const Binary* binary) { return binary->can_run(call, demands, device_); });
  return general != general_.end() ? *general : nullptr;
}

}  // namespace tilehound::runtime
