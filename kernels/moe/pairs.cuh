// What every kernel of the layer needs to know of its pairs.
#pragma once

#include "moe/launch.h"

namespace tilehound::moe {

__device__ __forceinline__ int lane_index() { return threadIdx.x % 32; }
__device__ __forceinline__ u32 lanes_before() { return (1U << lane_index()) - 1; }

// -1 if the pair's id is no expert's. It bypasses L1, as must all that is read before the previous kernel has
// been waited for.
__device__ __forceinline__ int expert_of(const MoeParams& params, int pair) {
  const i64 id = params.wide_ids ? __ldcg(static_cast<const i64*>(params.ids) + pair)
                                 : __ldcg(static_cast<const int*>(params.ids) + pair);
  return static_cast<u64>(id) < params.experts ? static_cast<int>(id) : -1;
}

// Of this lane and those before it, among the first kLanes.
template <int kLanes = 32>
__device__ __forceinline__ int running_sum(int value) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    const int before = __shfl_up_sync(~0U, value, distance);
    if (lane_index() >= distance) value += before;
  }
  return value;
}

}  // namespace tilehound::moe
