// How a stage's weights become the first operand of mma.sync, with up to 16 tokens. Each kind has
//
//   kStageK                     the depth of a stage;
//   row_of(half)                the tile's row that is the instruction's lane_group() + 8 * half;
//   factor(row, k)              what a row's sum is to be multiplied by;
//   read(stage, origin, has, multiply)
//                               which calls multiply(chunk, half, operand) for each half of each of the
//                               warp's chunks that it `has`, and returns something that depends on all that
//                               it loaded.
#pragma once

#include "decode/streaming/input.cuh"
#include "decode/streaming/work.cuh"
#include "packed/expand.cuh"
#include "ptx/mma.cuh"

namespace tilehound::streaming {

// A lane reads 16 bytes of two rows. So weights and input alike come in another order of K than the
// instruction's, which is the same to a sum.
struct DenseTiles {
  static constexpr int kStageK = kTileK;

  static __device__ int row_of(int half) { return lane_group() + 8 * half; }
  static __device__ float factor(const WeightRow&, int) { return 1; }

  template <class Has, class Multiply>
  static __device__ __forceinline__ u32 read(const char* stage, const char*, Has has, Multiply multiply) {
    const char* rows = stage + lane_group() * kWeightPitch + 16 * lane_in_group();
    u32 loaded = 0;
#pragma unroll
    for (int chunk = 0; chunk < kStageK / kRoundK; ++chunk) {
      if (!has(chunk)) break;
      const uint4 upper = *reinterpret_cast<const uint4*>(rows + 2 * own_chunk_k(chunk));
      const uint4 lower = *reinterpret_cast<const uint4*>(rows + 2 * own_chunk_k(chunk) + 8 * kWeightPitch);
      loaded ^= upper.x ^ lower.x;
      multiply(chunk, 0, {upper.x, lower.x, upper.y, lower.y});
      multiply(chunk, 1, {upper.z, lower.z, upper.w, lower.w});
    }
    return loaded;
  }
};

// The dense head of a packed model, whose input is in the instruction's order.
struct MatrixTiles : DenseTiles {
  template <class Has, class Multiply>
  static __device__ __forceinline__ u32 read(const char* stage, const char*, Has has, Multiply multiply) {
    const u32 rows =
        __cvta_generic_to_shared(stage) + lane_index() % 16 * kMatrixPitch + lane_index() / 16 * 16;
    u32 loaded = 0;
#pragma unroll
    for (int i = 0; i < 2 * kStageK / kRoundK; ++i) {
      if (!has(i / 2)) break;
      u32 operand[4];
      ptx::load_matrices<false>(operand, rows + 2 * own_chunk_k(i / 2) + i % 2 * 32);
      loaded ^= operand[0];
      multiply(i / 2, i % 2, operand);
    }
    return loaded;
  }
};

template <packed::Format kFormat>
struct PackedTiles {
  static constexpr int kStageK = kPlan.strip_k;

  static __device__ int row_of(int half) { return 2 * lane_group() + half; }
  static __device__ float factor(const WeightRow& weights, int k) {
    return packed::row_factor<kFormat, kType>(weights.strip(k), k, weights.row % packed::kStripRows);
  }

  template <class Has, class Multiply>
  static __device__ __forceinline__ u32 read(const char* stage, const char* origin, Has has,
                                             Multiply multiply) {
    const int own = own_chunk_k(0) / kLayout.depth * kLayout.bytes;
    u32 loaded = 0;
#pragma unroll
    for (int pair = 0; pair < kStageK / kRoundK; pair += 2) {
      if (!has(pair)) break;
      const int tile = own + pair * kRoundK / kLayout.depth * kLayout.bytes;
      const packed::Chunk<kFormat, kType> weights(stage + tile, thread_index() / 32 % kLayout.chunks,
                                                  origin + tile);
#pragma unroll
      for (int fragment = 0; fragment < 4; ++fragment) {
        u32 operand[4];
        weights.expand(fragment, operand);
        if (fragment % 2 == 0) loaded ^= operand[0];
        multiply(pair + fragment / 2, fragment % 2, operand);
      }
    }
    return loaded;
  }
};

template <packed::Format kFormat>
struct TilesOf : PackedTiles<kFormat> {};

template <>
struct TilesOf<packed::Format::kDense> : DenseTiles {};

using LayerTiles = TilesOf<kKind.format>;

}  // namespace tilehound::streaming
