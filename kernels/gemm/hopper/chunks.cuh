// How a tile of D, or of C, lies in shared memory: in chunks of 64 of wgmma's rows, each as swizzled TMA
// boxes. With swapped operands a box is the chunk's transpose.
#pragma once

#include "gemm/hopper/accumulator.cuh"
#include "ptx/shared.cuh"

namespace tilehound::hopper {

// A lane's part of a chunk, as pairs of 16-bit values. A group is what one stmatrix or ldmatrix moves.
struct Chunk {
  static constexpr int kColumns = kPlan.chunk_columns;
  static constexpr int kRows = kPlan.chunk_rows;
  static constexpr int kGroupColumns = kPlan.group_columns;
  static constexpr int kGroups = kColumns / kGroupColumns;
  static constexpr int kInBlock = ceil_div(kPlan.output_columns, kColumns);
  static constexpr int kInTile = kPlan.row_blocks * kInBlock;  // Of one consumer.
  static constexpr int kBoxColumns = kPlan.box_columns;
  static constexpr int kBoxBytes = 2 * kRows * kBoxColumns;
  static constexpr u32 kRowBytes = 2 * (Config::swap ? kRows : kBoxColumns);

  u32 groups[kGroups][4];

  // Values 2 * half and the next of the chunk's fragment number `fragment`.
  __device__ __forceinline__ u32& pair(int fragment, int half) {
    const int index = fragment * kFragmentValues / 2 + half;
    return groups[index / 4][index % 4];
  }

  // The last of a block may be narrower.
  static constexpr int columns(int chunk) {
    const int left = kPlan.output_columns - chunk % kInBlock * kColumns;
    return left < kColumns ? left : kColumns;
  }

  static constexpr u32 swizzled(u32 offset) { return offset ^ (offset >> 3 & (kRowBytes - 16)); }

  // Of the row that this lane addresses when its warp moves a group.
  static __device__ __forceinline__ u32 group_offset(int warp, int group) {
    const u32 lane = lane_index();
    if constexpr (kGroupColumns == 32) return swizzled((group * 32 + lane) * kRowBytes + warp % 4 * 16);
    const u32 row = warp % 4 * 16 + lane / 8 % 2 * 8;
    const u32 column = group * 16 + lane / 16 * 8;
    return swizzled(Config::swap ? (column + lane % 8) * kRowBytes + 2 * row
                                 : group * 16 / kBoxColumns * kBoxBytes + (row + lane % 8) * kRowBytes +
                                       2 * (column % kBoxColumns));
  }

  // Calls visit(corner, offset) for each box of a consumer's chunk.
  template <class Visit>
  static __device__ __forceinline__ void for_each_box(const Job& job, int consumer, u32 chunk, Visit visit) {
    const int row = (consumer * kPlan.row_blocks + chunk / kInBlock) * kRows;
#pragma unroll
    for (int box = 0; box < kColumns / kBoxColumns; ++box) {
      const int column = chunk % kInBlock * kColumns + box * kBoxColumns;
      if (box > 0 && column >= kPlan.output_columns) break;
      const Place corner = corner_of(job) + from_wgmma(row, column);
      visit(ptx::Corner{corner.n, corner.m, Config::kind.grouped ? 0 : job.batch}, box * kBoxBytes);
    }
  }
};

// TMA clips a box at the matrix's edge, but not at a group's end. A warpgroup copies such a box itself.
__device__ __forceinline__ void store_box_of_group(const GemmParams& params, int group_end,
                                                   ptx::Corner corner, u32 box) {
  constexpr u32 kInRow = Chunk::kRowBytes / 16;
  const int column = corner.inner + threadIdx.x % kInRow * 8;
  if (column >= (kGated ? params.n / 2 : params.n)) return;
  const int rows = min(kLaunch.d_box.outer, group_end - corner.outer);
#pragma unroll 1
  for (int row = threadIdx.x % kWarpgroupThreads / kInRow; row < rows; row += kWarpgroupThreads / kInRow) {
    const float4 values =
        ptx::load_shared(box + Chunk::swizzled(row * Chunk::kRowBytes + threadIdx.x % kInRow * 16));
    *reinterpret_cast<float4*>(static_cast<u16*>(params.d) + (corner.outer + row) * params.ldd + column) =
        values;
  }
}

}  // namespace tilehound::hopper
