// The sizes of a grouped problem's groups. A call's are known only on the GPU, so kernels are tuned on these.
#pragma once

#include <vector>

#include "ops/gemm/schedule.hpp"
#include "ops/gemm/shape.hpp"

namespace tilehound::gemm {

// Throws Cause::kBadInput if the shape has a batch.
void set_groups(Shape& shape, int64_t groups);

// As a router deals tokens: uneven, with the busiest group at about twice the mean, and always the same.
std::vector<int> typical_group_ends(const Shape& shape);

// Those of the typical groups that have rows.
int64_t busy_groups(const Shape& shape);

// For the cost models, by a formula: about how many groups have rows, and into how many tiles of `height`
// rows such a group falls.
double expected_busy_groups(const Shape& shape);
double expected_tiles_in_group(const Shape& shape, int height);

// As divide(), but a grouped shape has the tiles that it is expected to have, not the most that it can.
Division expected_division(const GemmLaunch& launch, const Shape& shape, int64_t resident);

// For the checks: far more uneven, with about a third of the groups empty.
std::vector<int> ragged_group_ends(const Shape& shape, u32 seed);

}  // namespace tilehound::gemm
