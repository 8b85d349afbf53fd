// How a tile of D, or of C, lies in shared memory: in chunks of 64 of wgmma's rows, each as swizzled TMA
// boxes. With swapped operands a box is the chunk's transpose.
#pragma once

#include "gemm/hopper/accumulator.cuh"
#include "ptx/mma.cuh"
#include "ptx/shared.cuh"
#include "ptx/shared_words.cuh"

namespace tilehound::hopper {

// A lane's part of a chunk, in D's type. A group is what one stmatrix or ldmatrix moves, or a fragment of
// f32.
class Chunk {
  static constexpr Dtype kOut = Config::kind.out;
  static constexpr bool kFloats = kOut == Dtype::kF32;

 public:
  static constexpr int kColumns = kPlan.chunk_columns;
  static constexpr int kRows = kPlan.chunk_rows;
  static constexpr int kGroupColumns = kPlan.group_columns;
  static constexpr int kGroups = kColumns / kGroupColumns;
  static constexpr int kFragmentsInChunk = kFloats ? kGroups : 8 * kGroups / kFragmentValues;
  static constexpr int kInBlock = ceil_div(kPlan.output_columns, kColumns);
  static constexpr int kInTile = kPlan.row_blocks * kInBlock;  // Of one consumer.
  static constexpr int kBoxRows = kPlan.box_rows;
  static constexpr int kBoxColumns = kPlan.box_columns;
  static constexpr int kBoxBytes = size_of(kOut) * kBoxRows * kBoxColumns;
  static constexpr u32 kRowBytes = size_of(kOut) * (Config::swap ? kBoxRows : kBoxColumns);

  // Value i of the chunk's fragment number `fragment`, in the low bits.
  __device__ __forceinline__ u32 bits(int fragment, int i) {
    return kFloats ? groups_[fragment][i] : pair(fragment, i / 2) >> i % 2 * 16;
  }

  __device__ __forceinline__ void set(int fragment, float4 values) {
    if constexpr (kFloats) {
      const float all[] = {values.x, values.y, values.z, values.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) groups_[fragment][i] = __float_as_uint(all[i]);
    } else {
      pair(fragment, 0) = ptx::narrow_pair<kOut>(values.x, values.y);
      if constexpr (!kGated) pair(fragment, 1) = ptx::narrow_pair<kOut>(values.z, values.w);
    }
  }

  // As the tile's chunk number `chunk`, by a whole warp.
  __device__ __forceinline__ void read(u32 buffer, int warp, int chunk) {
#pragma unroll
    for (int group = 0; group * kGroupColumns < columns(chunk); ++group) {
      if constexpr (kFloats) {
#pragma unroll
        for (int i = 0; i < 4; ++i)
          groups_[group][i] = ptx::load_shared_word(buffer + float_offset(warp, group, i));
      } else {
        ptx::load_matrices<bool{Config::swap}>(groups_[group], buffer + group_offset(warp, group));
      }
    }
  }

  __device__ __forceinline__ void write(bool enabled, u32 buffer, int warp, int chunk) const {
#pragma unroll
    for (int group = 0; group * kGroupColumns < columns(chunk); ++group) {
      if constexpr (kFloats) {
        constexpr int kRun = Config::swap ? 1 : 2;
#pragma unroll
        for (int i = 0; i < 4; i += kRun)
          ptx::store_shared_words<kRun>(enabled, buffer + float_offset(warp, group, i), &groups_[group][i]);
      } else {
        ptx::store_matrices<bool{Config::swap}>(enabled, buffer + group_offset(warp, group), groups_[group]);
      }
    }
  }

  // The last of a block may be narrower.
  static constexpr int columns(int chunk) {
    const int left = kPlan.output_columns - chunk % kInBlock * kColumns;
    return left < kColumns ? left : kColumns;
  }

  static constexpr u32 swizzled(u32 offset) { return offset ^ (offset >> 3 & (kRowBytes - 16)); }

  // Calls visit(corner, offset) for each box of a consumer's chunk.
  template <class Visit>
  static __device__ __forceinline__ void for_each_box(const Job& job, int consumer, u32 chunk, Visit visit) {
    const int row = (consumer * kPlan.row_blocks + chunk / kInBlock) * kRows;
#pragma unroll
    for (int box = 0; box < kRows / kBoxRows * (kColumns / kBoxColumns); ++box) {
      const int column = chunk % kInBlock * kColumns + box % (kColumns / kBoxColumns) * kBoxColumns;
      if (box > 0 && column >= kPlan.output_columns) break;
      const Place corner = corner_of(job) + from_wgmma(row + box % (kRows / kBoxRows) * kBoxRows, column);
      visit(ptx::Corner{corner.n, corner.m, Config::kind.grouped ? 0 : job.batch}, box * kBoxBytes);
    }
  }

 private:
  // Values 2 * half and the next of a fragment.
  __device__ __forceinline__ u32& pair(int fragment, int half) {
    const int index = fragment * kFragmentValues / 2 + half;
    return groups_[index / 4][index % 4];
  }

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

  // Of this lane's value i of a fragment.
  static __device__ __forceinline__ u32 float_offset(int warp, int fragment, int i) {
    const u32 row = warp % 4 * 16 + lane_index() / 4;
    const u32 column = lane_index() % 4 * 2 + i % 2;
    if constexpr (Config::swap) {
      const u32 first = row / kBoxRows * kBoxBytes + swizzled(column * kRowBytes + row % kBoxRows * 4);
      return (first ^ i / 2 * 32) + fragment * 8 * kRowBytes;
    }
    return (swizzled(row * kRowBytes + column * 4) ^ fragment * 32) + i / 2 * 8 * kRowBytes;
  }

  u32 groups_[kGroups][4];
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
