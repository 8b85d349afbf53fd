// TF32 in every layout. wgmma reads it from shared memory only where K is contiguous. Otherwise its first
// operand goes through registers, and its second is transposed where it lies. TMA has rounded both.
#pragma once

#include "gemm/hopper/accumulator.cuh"
#include "gemm/hopper/residual.cuh"
#include "ptx/shared_words.cuh"

namespace tilehound::hopper {

// Starts the products of one stage, as Accumulator::multiply does, in an even number of groups. A group is
// loaded while the one before it runs.
template <int kCount>
__device__ __forceinline__ void multiply_from_registers(float (&acc)[kPlan.row_blocks][kCount],
                                                        const Descriptors& descriptors, u32 stage, bool add) {
  constexpr int kBlocks = kPlan.row_blocks;
  constexpr int kProducts = kPlan.products_in_group;  // Each is of 64 rows and 8 of K.
  // A lane needs K of t and t + 4. With odd lanes taking the second first, no two meet in a bank.
  const bool odd = lane_index() % 2 == 1;
  const u32 own =
      stage * kPlan.stage_bytes + RowOperand::address_of_float(own_first_row(), lane_index() % 4 + 4 * odd);
#pragma unroll
  for (int first = 0; first < kPlan.a.depth / 8 * kBlocks; first += kProducts) {
    if (first > 0) ptx::wait_for_products<1>();
    u32 rows[kProducts][4];
#pragma unroll
    for (int i = 0; i < 2 * kProducts; ++i) {
      const int product = first + i / 2;
      const u32 offset =
          RowOperand::distance_of_floats(product % kBlocks * kWgmmaRows, product / kBlocks * 8);
      // In the swizzle, 8 rows further is ^ 32, and 4 of K further is ^ (4 * 128 + 64).
      const u32 early = ptx::load_shared_word((own ^ i % 2 * 32) + offset);
      const u32 late = ptx::load_shared_word((own ^ i % 2 * 32 ^ 576) + offset);
      rows[i / 2][i % 2] = odd ? late : early;
      rows[i / 2][i % 2 + 2] = odd ? early : late;
    }
#pragma unroll
    for (int i = 0; i < 4 * kProducts; ++i) ptx::pin(rows[i / 4][i % 4]);
    ptx::begin_products();
#pragma unroll
    for (int product = first; product < first + kProducts; ++product) {
      const u64 columns = descriptors.of_columns(stage, product / kBlocks * 16);
      ptx::wgmma_tf32(acc[product % kBlocks], rows[product - first], columns, add || product >= kBlocks);
    }
    ptx::commit_products();
  }
}

// By a whole warp: a swizzled square of 32 floats a side.
__device__ __forceinline__ void transpose_square(u32 square) {
  const u32 lane = lane_index();
  u32 column[kWideSpan / 4][4];
#pragma unroll
  for (u32 row = 0; row < kWideSpan; ++row)
    column[row / 4][row % 4] = ptx::load_shared_word((square + 4 * lane ^ row % 8 * 16) + row * kSlabBytes);
  __syncwarp();
#pragma unroll
  for (u32 i = 0; i < kWideSpan / 4; ++i)
    ptx::store_shared_words<4>(true, square + lane * kSlabBytes + lane % 8 * 16 ^ i * 16, column[i]);
}

// The role of each transposer warp. They take the squares in turn, on through the steps, and a stage is full
// only once all of them have arrived.
__device__ __forceinline__ void transpose_stages(const GemmParams& params, int transposer) {
  constexpr int kSquares = kPlan.columns / kWideSpan;
  Pipeline pipeline;
  Landing landing;
  const auto pass_on = [&] {
    __syncwarp();
    if (lane_index() == 0) ptx::arrive(pipeline.full_barrier());
    pipeline.advance();
    landing.advance();
  };
  int square = transposer;
  Jobs().for_each(params, [&](const Job& job) {
#pragma unroll 1
    for (int step = 0; step < job.steps; ++step, square -= kSquares) {
      landing.wait_until_full();
      if (square < kSquares) {
#pragma unroll 1
        for (; square < kSquares; square += kPlan.transposer_warps)
          transpose_square(pipeline.stage() * kPlan.stage_bytes +
                           ColumnOperand::address_of_float(square * kWideSpan, 0));
        ptx::fence_for_async_reads();
      }
      pass_on();
    }
    // Nothing lands in C's steps, but both rings must keep in phase.
#pragma unroll 1
    for (int step = 0; step < Residual::steps(job); ++step) {
      pipeline.wait_until_empty();
      if (transposer == 0 && lane_index() == 0) ptx::arrive(landing.full_barrier());
      pass_on();
    }
  });
}

}  // namespace tilehound::hopper
