#include "runtime/catalog.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <tuple>

namespace tilehound::runtime {
namespace {

template <class Op>
auto tuned_key(const Tuned<Op>& tuned) {
  return std::pair(Op::series(tuned.shape), Op::tokens(tuned.shape));
}

// A winner is fast near where it was measured: down to half of that M, or to 1 if it all fits the smallest
// tile.
bool in_range(int64_t m, int64_t tuned_m) { return tuned_m <= 16 || 2 * m >= tuned_m; }

// In doublings, summed over the sizes.
template <class Op>
double distance_between(const typename Op::Shape& left, const typename Op::Shape& right) {
  const auto apart = [](int64_t a, int64_t b) {
    return std::abs(std::log2(static_cast<double>(a + 1) / static_cast<double>(b + 1)));
  };
  const auto sizes = Op::sizes(left);
  return std::inner_product(sizes.begin(), sizes.end(), Op::sizes(right).begin(), 0.0, std::plus{}, apart);
}

bool is_loss(const Comparison& comparison) {
  const Baseline* best = best_baseline(comparison);
  return best != nullptr && best->us * (1 + comparison.noise) < comparison.us;
}

// A call with a bias has no "cublas" baseline: frameworks give it to cuBLASLt's heuristic. What cuBLASLt
// cannot do in one call has only one of the last two.
double speedup_over_default(const Comparison& comparison) {
  for (const std::string_view name : {"cublas", "lt_heuristic", "unfused", "loop"}) {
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

template <class Op>
Catalog<Op>::Catalog(const db::Snapshot& snapshot, const gpu::Device& device, Mode preferred,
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
      const Shape* shape = Op::shape_of(*problem);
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
    attempt([&] {
      if (Op::shape_of(*parse_problem(kernel.key.problem)) == nullptr) return;
      general_.push_back(add_binary(kernel.config, kernel.cubin));
    });
  }
  std::ranges::stable_sort(winners_, {}, [&](const Tuned<Op>& tuned) {
    return std::tuple(tuned_key(tuned), tuned.mode != preferred, tuned.mode);
  });
}

template <class Op>
const Binary<Op>* Catalog<Op>::add_binary(const std::string& config, const jit::CubinPtr& cubin) {
  return &binaries_.try_emplace(cubin->hash + config, config, cubin).first->second;
}

template <class Op>
bool Catalog<Op>::admits(const Binary<Op>& binary, const Call& call, Scratch scratch) const {
  if (!binary.takes(call, scratch)) return false;
  return !constraints_.any() ||
         Op::keeps(constraints_, binary.description(), binary.family(), call.shape(), device_);
}

template <class Op>
std::span<const Tuned<Op>> Catalog<Op>::covering(const Shape& shape) const {
  const std::pair key(Op::series(shape), Op::tokens(shape));
  const auto first = std::ranges::lower_bound(winners_, key, {}, tuned_key<Op>);
  if (first == winners_.end() || Op::series(first->shape) != key.first ||
      !in_range(key.second, Op::tokens(first->shape))) {
    return {};
  }
  return {first, std::find_if(first, winners_.end(),
                              [&](const Tuned<Op>& next) { return next.shape != first->shape; })};
}

template <class Op>
bool Catalog<Op>::tuned_at_any_m(const Shape& shape) const {
  return std::ranges::binary_search(winners_, Op::series(shape), {},
                                    [](const Tuned<Op>& tuned) { return Op::series(tuned.shape); });
}

template <class Op>
const Binary<Op>* Catalog<Op>::stand_in(const Call& call, Scratch scratch) const {
  const Binary<Op>* nearest = nullptr;
  double least = std::numeric_limits<double>::infinity();
  for (const Tuned<Op>& tuned : winners_) {
    if (!admits(*tuned.binary, call, scratch)) continue;
    if (const double distance = distance_between<Op>(tuned.shape, call.shape()); distance < least) {
      least = distance;
      nearest = tuned.binary;
    }
  }
  if (nearest != nullptr) return nearest;
  const auto general = std::ranges::find_if(
      general_, [&](const Binary<Op>* binary) { return admits(*binary, call, scratch); });
  return general != general_.end() ? *general : nullptr;
}

template class Catalog<Gemm>;
template class Catalog<Attention>;

}  // namespace tilehound::runtime
