// Weighs a token's results and adds them up, in fp32 and in the order of its ids.
#pragma once

#include "moe/gate.cuh"
#include "moe/pairs.cuh"
#include "ptx/grid.cuh"

namespace tilehound::moe {

__device__ __forceinline__ float weight_of(const MoeParams& params, int pair) {
  if (params.weight_type == Dtype::kF32) return __ldcg(static_cast<const float*>(params.weights) + pair);
  const u16 bits = __ldcg(static_cast<const u16*>(params.weights) + pair);
  return params.weight_type == Dtype::kF16 ? ptx::widen<Dtype::kF16>(bits) : ptx::widen<Dtype::kBf16>(bits);
}

// The grid has a row of blocks for each piece of y's rows. It starts once all but the second product is complete.
template <Dtype kType>
__device__ __forceinline__ void combine(const MoeParams& params) {
  constexpr int kBatch = 8;
  const int top = params.top.value;
  const u32 units = params.down.n / 8;
  const u32 unit = blockIdx.y * kMoeRowThreads + threadIdx.x;
  float sums[8] = {};
#pragma unroll 1
  for (int first = 0; first < top; first += kBatch) {
    const int slot = first + lane_index() % kBatch;
    const int own_row = slot < top ? __ldcg(&params.pair_rows[blockIdx.x * top + slot]) : -1;
    const float own_weight = slot < top ? weight_of(params, blockIdx.x * top + slot) : 0;
    ptx::wait_for_previous_kernel();
    ptx::let_next_kernel_start();
    uint4 results[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int row = __shfl_sync(~0U, own_row, i);
      if (row >= 0 && unit < units)
        results[i] = __ldcs(static_cast<const uint4*>(params.down.output) + u64{units} * row + unit);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float weight = __shfl_sync(~0U, own_row >= 0 ? own_weight : 0, i);
#pragma unroll
      for (int j = 0; j < 8; ++j) sums[j] = fmaf(weight, element_of<kType>(results[i], j), sums[j]);
    }
  }
  if (unit < units)
    static_cast<uint4*>(params.y)[u64{units} * blockIdx.x + unit] = narrow_eight<kType>([&](int j) { return sums[j]; });
}

}  // namespace tilehound::moe
