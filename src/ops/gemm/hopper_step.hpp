// The cost model's count of what the consumers of the Hopper family do in one step.
#pragma once

#include <algorithm>

#include "ops/gemm/hopper_cost.hpp"

namespace tilehound::hopper {

// The larger of two limits, which is felt a little before it is the larger.
inline double soft_max(double a, double b, double softness) {
  const double high = std::max(a, b);
  const double ratio = std::min(a, b) / high;
  return high * (1 + softness * ratio * ratio * ratio);
}

// What one wgmma reads from shared memory, which delivers 128 bytes a cycle.
inline double wgmma_bytes(double columns) { return 32.0 * (kWgmmaRows + columns); }

// With `columns` in a wgmma on average, and `sharing` blocks on the SM.
double multiplying_cycles(const gemm::Shape& shape, const Knobs& knobs, const Plan& plan, const Rates& rates,
                          double columns, double sharing);

}  // namespace tilehound::hopper
