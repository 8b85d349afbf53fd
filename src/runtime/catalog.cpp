#include "runtime/catalog.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <tuple>

#include "ops/gemm/constraints.hpp"
#include "ops/gemm/problem.hpp"

namespace tilehound::runtime {
namespace {

auto sort_key(const gemm::Shape& shape) {
  return std::tuple(shape.n, shape.k, shape.batch, code_of(shape.kind), shape.m);
}

auto tuned_key(const Tuned& tuned) { return sort_key(tuned.shape); }

bool differ_only_in_m(gemm::Shape left, const gemm::Shape& right) {
  left.m = right.m;
  return left == right;
}

// A winner is fast near where it was measured: down to half of that M, or to 1 if it all fits the smallest
// tile.
bool in_range(int64_t m, int64_t tuned_m) { return tuned_m <= 16 || 2 * m >= tuned_m; }

// In doublings, summed over the sizes.
double distance_between(const gemm::Shape& left, const gemm::Shape& right) {
  const auto apart = [](int64_t a, int64_t b) {
    return std::abs(std::log2(static_cast<double>(a + 1) / static_cast<double>(b + 1)));
  };
  return apart(left.m, right.m) + apart(left.n, right.n) + apart(left.k, right.k) +
         apart(left.batch, right.batch);
}

bool is_loss(const Comparison& comparison) {
  const Baseline* best = best_baseline(comparison);
  return best != nullptr && best->us * (1 + comparison.noise) < comparison.us;
}

// A call with a bias has no "cublas" baseline: frameworks give it to cuBLASLt's heuristic.
double speedup_over_default(const Comparison& comparison) {
  for (const std::string_view name : {"cublas", "lt_heuristic"}) {
    const auto found = std::ranges::find(comparison.baselines, name, &Baseline::name);
    if (found != comparison.baselines.end()) return found->us / comparison.us;
  }
  return 0;
}

// At a smaller M the own kernel takes at most its tuned time, and cuBLAS at least its tuned time scaled by
// the hardware limits. The limit grows with M, so those at which the own kernel stays level are found by
// bisection.
int64_t lowest_supported_m(const Problem& problem, const Comparison& comparison, const gpu::Device& device) {
  const double lead = speedup_over_default(comparison) * (1 + comparison.noise);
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
                    "tune again to get this version's",
                    family->name));
    }
  }
}

}  // namespace

Catalog::Catalog(const db::Snapshot& snapshot, const gpu::Device& device, Mode preferred,
                 const std::string& driver_version, Warnings& warnings, const Constraints& constraints)
    : device_(device), constraints_(constraints) {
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
  std::optional<Constraints> other_constraints;
  for (const db::Winner& winner : snapshot.winners) {
    attempt([&] {
      const ProblemPtr problem = parse_problem(winner.key.problem);
      const gemm::Shape* shape = gemm::shape_of(*problem);
      if (shape == nullptr) return;
      const Objective objective = parse_objective(winner.key.objective);
      if (objective.constraints != constraints) {
        other_constraints = objective.constraints;
        return;
      }
      const Comparison& comparison = winner.comparison;
      const bool lost = is_loss(comparison);
      winners_.push_back({.shape = *shape,
                          .mode = objective.mode,
                          .binary = add_binary(winner.config, snapshot.cubins.at(winner.cubin_hash)),
                          .lost = lost,
                          .vendor_recipe = lost ? best_baseline(comparison)->recipe : "",
                          .vendor_version = winner.provenance.versions.vendor,
                          .speedup_over_default = speedup_over_default(comparison),
                          .lowest_supported_m = lowest_supported_m(*problem, comparison, device),
                          .noise = comparison.noise});
      warn_if_stale(winner, driver_version, warnings);
    });
  }
  if (winners_.empty() && other_constraints) {
    warnings.once(
        formatted("the winners were tuned under other constraints ({}) than these ({}), and are not used",
                  describe(*other_constraints), describe(constraints)));
  }
  for (const db::GeneralKernel& kernel : snapshot.general) {
    attempt([&] { general_.push_back(add_binary(kernel.config, kernel.cubin)); });
  }
  std::ranges::stable_sort(winners_, {}, [&](const Tuned& tuned) {
    return std::tuple(tuned_key(tuned), tuned.mode != preferred, tuned.mode);
  });
}

const Binary* Catalog::add_binary(const std::string& config, const jit::CubinPtr& cubin) {
  return &binaries_.try_emplace(cubin->hash + config, config, cubin).first->second;
}

bool Catalog::admits(const Binary& binary, const Call& call, Scratch scratch) const {
  if (!binary.takes(call, scratch)) return false;
  return !constraints_.any() ||
         (gemm::breach(constraints_, binary.description(), call.shape()) == nullptr &&
          gemm::breach(constraints_, binary.family(), call.shape(), device_) == nullptr);
}

std::span<const Tuned> Catalog::covering(const gemm::Shape& shape) const {
  const auto first = std::ranges::lower_bound(winners_, sort_key(shape), {}, tuned_key);
  if (first == winners_.end() || !differ_only_in_m(first->shape, shape) ||
      !in_range(shape.m, first->shape.m)) {
    return {};
  }
  return {first,
          std::find_if(first, winners_.end(), [&](const Tuned& next) { return next.shape != first->shape; })};
}

bool Catalog::tuned_at_any_m(const gemm::Shape& shape) const {
  gemm::Shape smallest = shape;
  smallest.m = 0;
  const auto first = std::ranges::lower_bound(winners_, sort_key(smallest), {}, tuned_key);
  return first != winners_.end() && differ_only_in_m(first->shape, shape);
}

const Binary* Catalog::stand_in(const Call& call, Scratch scratch) const {
  const Binary* nearest = nullptr;
  double least = std::numeric_limits<double>::infinity();
  for (const Tuned& tuned : winners_) {
    if (!admits(*tuned.binary, call, scratch)) continue;
    if (const double distance = distance_between(tuned.shape, call.shape()); distance < least) {
      least = distance;
      nearest = tuned.binary;
    }
  }
  if (nearest != nullptr) return nearest;
  const auto general =
      std::ranges::find_if(general_, [&](const Binary* binary) { return admits(*binary, call, scratch); });
  return general != general_.end() ? *general : nullptr;
}

}  // namespace tilehound::runtime
