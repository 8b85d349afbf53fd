// Weighs a token's results and adds them up, in fp32 and in the order of its ids.
#pragma once

#include "moe/gate.cuh"
#include "moe/pairs.cuh"
#include "ptx/counter.cuh"
#include "ptx/grid.cuh"

namespace tilehound::moe {

__device__ __forceinline__ float weight_of(const MoeParams& params, int pair) {
  if (params.weight_type == Dtype::kF32) return __ldcg(static_cast<const float*>(params.weights) + pair);
  const u16 bits = __ldcg(static_cast<const u16*>(params.weights) + pair);
  return params.weight_type == Dtype::kF16 ? ptx::widen<Dtype::kF16>(bits) : ptx::widen<Dtype::kBf16>(bits);
}

// No conversion gives this NaN.
constexpr u32 kUnwritten = ~0U;

// By the first `threads` of each block of the first product.
__device__ __forceinline__ void mark_unwritten(const MoeParams& params, int threads) {
  const u32 units = params.pairs() * (params.down.n / 8);
#pragma unroll 1
  for (u32 unit = blockIdx.x * threads + threadIdx.x; unit < units; unit += gridDim.x * threads)
    static_cast<uint4*>(params.down.output)[unit] = {kUnwritten, kUnwritten, kUnwritten, kUnwritten};
}

// With kPolls, which is for a warp of pairs, it reads the results until they are there. That cannot deadlock,
// since all blocks of the second product are running by then.
//
// The grid has a row of blocks for each piece of y's rows. It starts once all but the second product is
// complete.
template <Dtype kType, bool kPolls>
__device__ __forceinline__ void combine(const MoeParams& params) {
  constexpr int kBatch = 8;
  const int top = params.top.value;
  const u32 units = params.down.n / 8;
  const u32 unit = blockIdx.y * kMoeRowThreads + threadIdx.x;
  float sums[8] = {};
#pragma unroll 1
  for (int first = 0; first < top; first += kBatch) {
    const int slot = first + lane_index() % kBatch;
    const float own_weight = slot < top ? weight_of(params, blockIdx.x * top + slot) : 0;
    int rows[kBatch];
    if constexpr (kPolls) {
      const WarpOfPairs pairs(params);
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        rows[i] = first + i < top ? pairs.row_of(blockIdx.x * top + first + i) : -1;
    } else {
      const int own_row = slot < top ? __ldcg(&params.pair_rows[blockIdx.x * top + slot]) : -1;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) rows[i] = __shfl_sync(~0U, own_row, i);
    }
    if constexpr (!kPolls) ptx::wait_for_previous_kernel();
    if constexpr (!kPolls) ptx::let_next_kernel_start();
    uint4 results[kBatch] = {};
    ptx::spin_until([&] {
      u32 largest = 0;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const uint4* place = static_cast<const uint4*>(params.down.output) + u64{units} * rows[i] + unit;
        if (rows[i] >= 0 && unit < units) results[i] = kPolls ? ptx::load_relaxed(place) : __ldcs(place);
      }
#pragma unroll
      for (const uint4& result : results)
        largest = max(max(largest, max(result.x, result.y)), max(result.z, result.w));
      return !kPolls || largest != kUnwritten;
    });
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float given = __shfl_sync(~0U, own_weight, i);
      const float weight = rows[i] >= 0 ? given : 0;
#pragma unroll
      for (int j = 0; j < 8; ++j) sums[j] = fmaf(weight, element_of<kType>(results[i], j), sums[j]);
    }
  }
  if (unit < units)
    static_cast<uint4*>(params.y)[u64{units} * blockIdx.x + unit] =
        narrow_eight<kType>([&](int j) { return sums[j]; });
}

}  // namespace tilehound::moe
