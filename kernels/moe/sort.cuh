// A counting sort of the pairs by expert, in one cluster. Within an expert, their order is arbitrary.
#pragma once

#include "moe/pairs.cuh"
#include "ptx/cluster.cuh"
#include "ptx/grid.cuh"

namespace tilehound::moe {

// Calls use(pair, expert) for this thread's pairs, with several loads on their way at once.
template <class Use>
__device__ __forceinline__ void for_own_pairs(const MoeParams& params, Use use) {
  constexpr int kBatch = 8;
  const int stride = gridDim.x * kMoeSortThreads;
#pragma unroll 1
  for (int first = blockIdx.x * kMoeSortThreads + threadIdx.x; first < params.pairs();
       first += kBatch * stride) {
    int experts[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      experts[i] = expert_of(params, min(first + i * stride, params.pairs() - 1));
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * stride < params.pairs()) use(first + i * stride, experts[i]);
    }
  }
}

template <bool kListsTokens>
__device__ __forceinline__ void sort_pairs(const MoeParams& params) {
  constexpr int kMostBlocks = 8;
  __shared__ int counts[kMaxExperts];  // Of this block's pairs.
  __shared__ int next_rows[kMaxExperts];
  __shared__ int of_warps[kMoeSortThreads / 32];
  const int expert = threadIdx.x;
  const bool has_expert = expert < kMaxExperts;
  if (has_expert) counts[expert] = 0;
  __syncthreads();
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  for_own_pairs(params, [&](int, int chosen) {
    if (chosen >= 0) atomicAdd(&counts[chosen], 1);
  });
  ptx::sync_cluster();

  int total = 0;
  int of_earlier_blocks = 0;
#pragma unroll
  for (int block = 0; block < kMostBlocks; ++block) {
    const int count = has_expert && block < gridDim.x ? ptx::load_from_peer(&counts[expert], block) : 0;
    total += count;
    if (block < blockIdx.x) of_earlier_blocks += count;
  }
  int end = running_sum(total);
  if (lane_index() == 31) of_warps[threadIdx.x / 32] = end;
  ptx::sync_cluster();  // No peer reads this block's counts any more.
  end += __reduce_add_sync(~0U, lane_index() < threadIdx.x / 32 ? of_warps[lane_index()] : 0);
  if (has_expert) next_rows[expert] = end - total + of_earlier_blocks;
  if (blockIdx.x == 0) {
    if (has_expert) params.counts->pairs[expert] = total;
    if (expert == kMaxExperts) params.counts->rows = end;
    if (expert < 2) params.counts->tickets[expert] = 0;
  }
  __syncthreads();

  for_own_pairs(params, [&](int pair, int chosen) {
    const int row = chosen >= 0 ? atomicAdd(&next_rows[chosen], 1) : -1;
    params.pair_rows[pair] = row;
    if (kListsTokens && row >= 0) params.row_tokens[row] = params.top.quotient(pair);
  });
}

}  // namespace tilehound::moe
