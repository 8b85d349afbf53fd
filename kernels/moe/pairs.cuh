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

// With a lane for each pair.
__device__ __forceinline__ int own_expert(const MoeParams& params) {
  return lane_index() < params.pairs() ? expert_of(params, lane_index()) : -1;
}

// For so few pairs that each has a lane. Experts come in the order of their first pairs.
struct WarpOfPairs {
  int expert;
  int first;  // Of the lanes that have this one's expert,
  int count;  // their number,
  u32 rank;   // and this one's place among them.

  __device__ explicit WarpOfPairs(const MoeParams& params) : expert(own_expert(params)) {
    const u32 same = __match_any_sync(~0U, expert);
    first = expert >= 0 ? __ffs(same) - 1 : 32;
    count = __popc(same);
    rank = __popc(same & lanes_before());
  }

  // By the whole warp: a pair's place in the sorted order, or -1 if it has no expert.
  __device__ __forceinline__ int row_of(int pair) const {
    const int its_first = __shfl_sync(~0U, first, pair);
    const int row = __popc(__ballot_sync(~0U, first < its_first)) + __shfl_sync(~0U, rank, pair);
    return its_first < 32 ? row : -1;
  }
};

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
