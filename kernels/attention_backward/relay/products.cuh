// A warpgroup's products. Each only starts the tensor cores. Scores are transposed: their rows are keys.
#pragma once

#include "attention_backward/relay/relay.cuh"
#include "ptx/wgmma_registers.cuh"

namespace tilehound::relay {

// A thread has two rows of each matrix. Element i is in the row_of(i)-th, at column_of(i) + 2 * (lane % 4).
constexpr int row_of(int element) { return element / 2 % 2; }
constexpr int column_of(int element) { return element / 4 * 8 + element % 2; }

using Scores = float[kTileQueries / 2];
using RoundedScores = u32[kTileQueries / 16][4];
using KeyGradient = float[kPlan.width / 2];

template <int kCount>
__device__ __forceinline__ void pin_all(float (&matrix)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) ptx::pin(matrix[i]);
}

// Ends the life of what a matrix held, before a product overwrites it.
template <int kCount>
__device__ __forceinline__ void forget(float (&matrix)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "=f"(matrix[i]));
}

// An operand in shared memory, from `offset` on.
template <int kSlabBytes>
class Operand {
 public:
  __device__ explicit Operand(u32 offset)
      : first_(hidden(ptx::moved_descriptor(
            ptx::matrix_descriptor<kSlabRowBytes, kSlabBytes>(shared_address(0)), offset / 16))) {}

  // The `group`-th 16 of K, where K runs along the rows' elements, or from row to row.
  __device__ u64 columns(int group) const {
    return ptx::moved_descriptor(first_, (group / 4 * kSlabBytes + group % 4 * 32) / 16);
  }
  __device__ u64 rows(int group) const { return ptx::moved_descriptor(first_, group * kSlabRowBytes); }

 private:
  // There are no registers in which to keep descriptors from step to step.
  static __device__ u64 hidden(u64 descriptor) { return descriptor >> 32 << 32 | opaque(u32(descriptor)); }

  u64 first_;
};

// S = K @ Q^T or dP = V @ dO^T, for the 64 keys at `key_offset`.
__device__ __forceinline__ void multiply_scores(Scores& scores, u32 key_offset, u32 query_offset) {
  const Operand<kKeySlabBytes> keys(key_offset);
  const Operand<kQuerySlabBytes> queries(query_offset);
  forget(scores);
  ptx::begin_products();
#pragma unroll
  for (int group = 0; group < kPlan.width / 16; ++group)
    ptx::wgmma<kType, true, true>(scores, keys.columns(group), queries.columns(group), group > 0);
  ptx::commit_products();
}

// dV += P @ dO, or dK += dS @ Q.
__device__ __forceinline__ void accumulate(KeyGradient& sum, const RoundedScores& weights, u32 query_offset,
                                           bool add) {
  const Operand<kQuerySlabBytes> queries(query_offset);
  ptx::begin_products();
#pragma unroll
  for (int group = 0; group < kTileQueries / 16; ++group)
    ptx::wgmma_from_registers<kType, false>(sum, weights[group], queries.rows(group), add || group > 0);
  ptx::commit_products();
}

// A piece of dQ = dS^T @ K, over all the tile's keys.
__device__ __forceinline__ void multiply_piece(Piece& sum, u32 piece, u32 ds_offset, u32 key_offset) {
  const Operand<kKeySlabBytes> weights(ds_offset + piece_query(piece) / kSlabElements * kKeySlabBytes);
  const Operand<kKeySlabBytes> keys(key_offset + piece_slab(piece) * kKeySlabBytes);
  forget(sum);
  ptx::begin_products();
#pragma unroll
  for (int group = 0; group < kTileKeys / 16; ++group)
    ptx::wgmma<kType, false, false>(sum, weights.rows(group), keys.rows(group), group > 0);
  ptx::commit_products();
}

// Hands a warpgroup's `number`-th piece to its relay thread, once all but kPending later products are done.
// Its fence also publishes the dS that this warp has written.
template <int kPending>
__device__ __forceinline__ void hand_over(Piece& piece, u32 number, u32 warp, float scale,
                                          bool exists = true) {
  const Handover handover{warp / kGroupWarps};
  if (exists) ptx::wait(handover.ready_barrier(), number % 2);
  const Handling handling = Handling(uniform(handover.handling()));
  ptx::wait_for_products<kPending>();
  pin_all(piece);
  if (exists) write_piece(piece, handling, warp, scale);
  ptx::fence_for_async_reads();
  __syncwarp();
  if (exists && lane_index() == 0) ptx::arrive(handover.written_barrier());
}

}  // namespace tilehound::relay
