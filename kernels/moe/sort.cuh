// A counting sort of the pairs by expert, in one cluster. Within an expert, their order is arbitrary.
#pragma once

#include "moe/pairs.cuh"
#include "ptx/cluster.cuh"
#include "ptx/grid.cuh"

namespace tilehound::moe {

// Some of a thread's pairs, whose loads are on their way at once.
struct PairBatch {
  static constexpr int kSize = 8;

  int first;
  int experts[kSize];
  int ranks[kSize];  // Among the block's pairs of that expert.

  static __device__ int stride() { return gridDim.x * kMoeSortThreads; }
  __device__ int pair(int i) const { return first + i * stride(); }

  __device__ __forceinline__ void load_experts(const MoeParams& params) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) experts[i] = expert_of(params, min(pair(i), params.pairs() - 1));
  }
};

// Returns the thread's last batch. The ranks of its others wait in pair_rows.
__device__ __forceinline__ PairBatch rank_own_pairs(const MoeParams& params, int* counts) {
  PairBatch batch{static_cast<int>(blockIdx.x * kMoeSortThreads + threadIdx.x)};
  for (;; batch.first = batch.pair(batch.kSize)) {
    batch.load_experts(params);
#pragma unroll
    for (int i = 0; i < batch.kSize; ++i) {
      if (batch.pair(i) < params.pairs() && batch.experts[i] >= 0)
        batch.ranks[i] = atomicAdd(&counts[batch.experts[i]], 1);
    }
    if (batch.pair(batch.kSize) >= params.pairs()) return batch;
#pragma unroll
    for (int i = 0; i < batch.kSize; ++i) params.pair_rows[batch.pair(i)] = batch.ranks[i];
  }
}

template <bool kListsTokens>
__device__ __forceinline__ void place_own_pairs(const MoeParams& params, PairBatch batch,
                                                const int* first_rows) {
  while (true) {
#pragma unroll
    for (int i = 0; i < batch.kSize; ++i) {
      if (batch.pair(i) >= params.pairs()) break;
      const int row = batch.experts[i] >= 0 ? first_rows[batch.experts[i]] + batch.ranks[i] : -1;
      params.pair_rows[batch.pair(i)] = row;
      if (kListsTokens && row >= 0) params.row_tokens[row] = params.top.quotient(batch.pair(i));
    }
    batch.first = batch.pair(-batch.kSize);
    if (batch.first < 0) return;
    batch.load_experts(params);
#pragma unroll
    for (int i = 0; i < batch.kSize; ++i) batch.ranks[i] = params.pair_rows[batch.pair(i)];
  }
}

template <bool kListsTokens>
__device__ __forceinline__ void sort_pairs(const MoeParams& params) {
  constexpr int kMostBlocks = 8;
  __shared__ int counts[kMaxExperts];  // Of this block's pairs.
  __shared__ int first_rows[kMaxExperts];
  __shared__ int of_warps[kMoeSortThreads / 32];
  const int expert = threadIdx.x;
  const bool has_expert = expert < kMaxExperts;
  if (has_expert) counts[expert] = 0;
  __syncthreads();
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  const PairBatch last = rank_own_pairs(params, counts);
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
  if (has_expert) first_rows[expert] = end - total + of_earlier_blocks;
  if (blockIdx.x == 0) {
    if (has_expert) params.counts->pairs[expert] = total;
    if (expert == kMaxExperts) params.counts->rows = end;
    if (expert < 2) params.counts->tickets[expert] = 0;
  }
  __syncthreads();
  place_own_pairs<kListsTokens>(params, last, first_rows);
}

}  // namespace tilehound::moe
