// Exact f32 for few tokens, where the weights' way from DRAM takes longer than FFMA does. A lane keeps its
// rows of wgmma's layout, but for all columns and a quarter of K: so each weight is read by one lane alone.
#pragma once

#include "gemm/hopper/accumulator.cuh"
#include "ptx/shared.cuh"

namespace tilehound::hopper {

// Of the tile's first kColumns.
template <int kColumns>
class ExactSums {
  static constexpr int kRows = 2 * kPlan.row_blocks;

 public:
  __device__ __forceinline__ void add_stage(int stage) {
#pragma unroll(kRows* kColumns <= 32 ? kSlabs : 1)
    for (int slab = 0; slab < kSlabs; ++slab) {
#pragma unroll
      for (int half = 0; half < 2; ++half) add_four(stage * kPlan.stage_bytes, slab, half);
    }
    // TMA will overwrite what has been read.
    ptx::fence_for_async_reads();
    __syncwarp();
  }

  // Adds up the quarters of K. Each lane of a quad is left with its two of every 8 columns.
  __device__ __forceinline__ void finish(Accumulator& sum) const {
#pragma unroll
    for (int i = 0; i < 4 * kFragments; ++i) {
      const int block = i / (4 * kBlockFragments), index = i % (4 * kBlockFragments);
      const auto at = [&](int offset) {
        const int column = index / 4 * 8 + index % 2 + offset;
        return column < kColumns ? acc_[2 * block + index / 2 % 2][column % kColumns] : 0.0F;
      };
      sum.acc[block][index] = halve(halve(at(0), at(4), 2), halve(at(2), at(6), 2), 1);
    }
  }

 private:
  // The sum of `low` in a lane without `bit`, and of `high` in its partner that has it.
  static __device__ __forceinline__ float halve(float low, float high, int bit) {
    const bool upper = (lane_index() & bit) != 0;
    return (upper ? high : low) + __shfl_xor_sync(~0U, upper ? low : high, bit);
  }

  __device__ __forceinline__ void add_four(u32 stage, int slab, int half) {
    // Whichever spreads the weights over more banks.
    const int k = 4 * (RowOperand::kKMajor ? lane_index() % 4 * 2 + half : lane_index() % 4 + 4 * half);
    float4 rows[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const auto address = [&](int j) {
        const u32 in_slab = RowOperand::address_of_float(own_first_row() + i % 2 * 8, k + j);
        return stage + in_slab + RowOperand::distance_of_floats(i / 2 * kWgmmaRows, slab * kWideSpan);
      };
      const auto one = [&](int j) { return ptx::load_shared_float(address(j)); };
      rows[i] = RowOperand::kKMajor ? ptx::load_shared(address(0)) : float4{one(0), one(1), one(2), one(3)};
    }
#pragma unroll
    for (int j = 0; j < kColumns; ++j) {
      const float4 column = ptx::load_shared(stage + ColumnOperand::address_of_float(j % 8, k) +
                                             ColumnOperand::distance_of_floats(j / 8 * 8, slab * kWideSpan));
#pragma unroll
      for (int i = 0; i < kRows; ++i) acc_[i][j] = fmaf(rows[i].x, column.x, acc_[i][j]);
#pragma unroll
      for (int i = 0; i < kRows; ++i) acc_[i][j] = fmaf(rows[i].y, column.y, acc_[i][j]);
#pragma unroll
      for (int i = 0; i < kRows; ++i) acc_[i][j] = fmaf(rows[i].z, column.z, acc_[i][j]);
#pragma unroll
      for (int i = 0; i < kRows; ++i) acc_[i][j] = fmaf(rows[i].w, column.w, acc_[i][j]);
    }
  }

  float acc_[kRows][kColumns] = {};
};

}  // namespace tilehound::hopper
