// Which configs of the Hopper family can run a call.
#pragma once

#include "ops/gemm/hopper_cost.hpp"

namespace tilehound::hopper {

constexpr int kMaxCluster = 8;

// Null if there is none.
const char* find_obstacle(const gemm::Query& query, const Knobs& knobs, const Plan& plan);

}  // namespace tilehound::hopper
