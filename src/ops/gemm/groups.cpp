#include "ops/gemm/groups.hpp"

#include <cmath>
#include <numeric>

#include "base/error.hpp"
#include "check/workbench.h"

namespace tilehound::gemm {
namespace {

double unit_uniform(u32 seed, size_t index) { return (check::hash(seed, index) + 0.5) * 0x1p-32; }

// Each group gets its share of the rows, by `weights`, whose sum must be positive.
std::vector<int> ends_of_shares(std::vector<double> weights, int64_t rows) {
  std::partial_sum(weights.begin(), weights.end(), weights.begin());
  std::vector<int> ends;
  ends.reserve(weights.size());
  for (const double so_far : weights)
    ends.push_back(static_cast<int>(std::lround(so_far / weights.back() * static_cast<double>(rows))));
  return ends;
}

}  // namespace

void set_groups(Shape& shape, int64_t groups) {
  if (shape.batch != 1) fail(Cause::kBadInput, "batch is {}; a grouped product has no batch", shape.batch);
  shape.kind.grouped = true;
  shape.batch = groups;
}

std::vector<int> typical_group_ends(const Shape& shape) {
  std::vector<double> weights(shape.batch);
  // Popularity spans a factor of seven. Chance adds to that where groups are small.
  const double chance = std::sqrt(static_cast<double>(shape.batch) / static_cast<double>(shape.m));
  for (size_t group = 0; group < weights.size(); ++group)
    weights[group] = std::exp((2 + 2 * std::min(chance, 2.0)) * unit_uniform(1, group));
  return ends_of_shares(weights, shape.m);
}

int64_t busy_groups(const Shape& shape) {
  int64_t busy = 0;
  int start = 0;
  for (const int end : typical_group_ends(shape)) {
    if (end > start) ++busy;
    start = end;
  }
  return busy;
}

double expected_busy_groups(const Shape& shape) {
  const auto groups = static_cast<double>(shape.batch);
  return std::max(1.0, -groups * std::expm1(-static_cast<double>(shape.m) / groups));
}

double expected_tiles_in_group(const Shape& shape, int height) {
  const double tiles = static_cast<double>(shape.m) / expected_busy_groups(shape) / height;
  return tiles < 1 ? 1 + tiles * tiles / 2 : tiles + 0.5;
}

Division expected_division(const GemmLaunch& launch, const Shape& shape, int64_t resident) {
  Division division = divide(launch, shape.m, shape.n, shape.k, shape.batch, resident);
  if (!shape.kind.grouped) return division;
  const double rows = expected_tiles_in_group(shape, launch.tile_m * launch.cluster_m);
  division.rows = std::lround(rows);
  division.tiles = division.jobs = std::lround(rows * expected_busy_groups(shape)) * division.columns;
  division.clusters = std::min(division.clusters, division.jobs);
  return division;
}

std::vector<int> ragged_group_ends(const Shape& shape, u32 seed) {
  std::vector<double> weights(shape.batch);
  for (size_t group = 0; group < weights.size(); ++group) {
    const double draw = unit_uniform(seed, group);
    weights[group] = draw < 1.0 / 3 && group != seed % weights.size() ? 0 : std::exp(6 * draw);
  }
  return ends_of_shares(weights, shape.m);
}

}  // namespace tilehound::gemm
