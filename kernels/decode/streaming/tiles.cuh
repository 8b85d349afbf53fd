// How a stage's weights become the first operand of mma.sync, with up to 16 tokens. Each kind has
//
//   kStageK                     the depth of a stage;
//   kPromotes                   whether sums are partial, until promote(scales) gives those of a lane's two
//   rows; row_of(half)                the tile's row that is the instruction's lane_group() + 8 * half;
//   factor(row, k)              what a row's sum is to be multiplied by;
//   read(stage, origin, has, multiply, promote)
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
  static constexpr bool kPromotes = false;

  static __device__ int row_of(int half) { return lane_group() + 8 * half; }
  static __device__ float factor(const WeightRow&, int) { return 1; }

  template <class Has, class Multiply>
  static __device__ __forceinline__ u32 read(const char* stage, const char*, Has has, Multiply multiply,
                                             auto) {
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
  static __device__ __forceinline__ u32 read(const char* stage, const char*, Has has, Multiply multiply,
                                             auto) {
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
  // Scaling sums is cheaper than scaling weights, unless one instruction does all for a pair of those. More
  // tokens leave no registers for it.
  static constexpr bool kPromotes = kTokenTiles == 1 && packed::is_int4(kFormat) && kLayout.group >= 64 &&
                                    (kLayout.zeros || kType == Dtype::kF16);

  static __device__ int row_of(int half) { return 2 * lane_group() + half; }
  static __device__ float factor(const WeightRow& weights, int k) {
    return packed::row_factor<kFormat, kType>(weights.strip(k), k, weights.row % packed::kStripRows);
  }

  template <class Has, class Multiply>
  static __device__ __forceinline__ u32 read(const char* stage, const char* origin, Has has,
                                             Multiply multiply, auto promote) {
    // Otherwise the first fragment depends on all of a chunk's loads.
    constexpr bool kReadsTwice = !packed::is_int4(kFormat) || kLayout.group < 64;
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
        if constexpr (kPromotes) {
          weights.expand_unscaled(fragment, operand);
        } else {
          weights.expand(fragment, operand);
        }
        if (fragment == 0 || (fragment == 2 && kReadsTwice)) loaded ^= operand[0];
        multiply(pair + fragment / 2, fragment % 2, operand);
      }
      if constexpr (kPromotes) {
        if (!kLayout.zeros) loaded ^= __float_as_uint(weights.scales().x);
        promote(weights.scales());
      }
    }
    return loaded;
  }
};

// FP8 as a checkpoint has it. A lane reads 8 bytes of two rows, so its input is that of DenseTiles.
struct Fp8Tiles : DenseTiles {
  static constexpr int kStageK = kFp8TileK;
  static constexpr bool kPromotes = kKind.scaling == Scaling::kBlock;

  static __device__ float factor(const WeightRow& weights, int) {
    return kPromotes ? 1 : weights.scales[kKind.scaling == Scaling::kRow ? weights.row : 0];
  }

  template <class Has, class Multiply>
  static __device__ __forceinline__ u32 read(const char* stage, const char*, Has has, Multiply multiply,
                                             auto promote) {
    const char* rows = stage + lane_group() * kWeightPitch + 8 * lane_in_group();
    u32 loaded = 0;
#pragma unroll
    for (int chunk = 0; chunk < kStageK / kRoundK; ++chunk) {
      if (!has(chunk / 2 * 2)) break;
      const uint2 upper = *reinterpret_cast<const uint2*>(rows + own_chunk_k(chunk));
      const uint2 lower = *reinterpret_cast<const uint2*>(rows + own_chunk_k(chunk) + 8 * kWeightPitch);
      loaded ^= upper.x ^ lower.x;
      multiply(chunk, 0, {pair(upper.x, 0), pair(lower.x, 0), pair(upper.x, 1), pair(lower.x, 1)});
      multiply(chunk, 1, {pair(upper.y, 0), pair(lower.y, 0), pair(upper.y, 1), pair(lower.y, 1)});
      if (!kPromotes || chunk % 2 == 0) continue;
      const float scale =
          reinterpret_cast<const float*>(stage + kStageK)[u32(own_chunk_k(chunk)) / kScaleBlock];
      loaded ^= __float_as_uint(scale);
      promote({scale, scale});
    }
    return loaded;
  }

 private:
  static __device__ __forceinline__ u32 pair(u32 codes, int which) {
    using Pair = packed::Halves<kType>;
    constexpr int kShift = Pair::kFractionBits - 3;
    const u32 bits = ptx::widen_bytes(codes, which) << kShift & (Pair::kSigns | Pair::twice(0x7f << kShift));
    return Pair::scaled(bits, Pair::kBias - 7);
  }
};

// Those of the layers, and of a dense head.
template <packed::Format kFormat, bool kIsFp8>
struct TilesOf {
  using Layer = PackedTiles<kFormat>;
  using Head = MatrixTiles;
};

template <>
struct TilesOf<packed::Format::kDense, false> {
  using Layer = DenseTiles;
  using Head = DenseTiles;
};

template <>
struct TilesOf<packed::Format::kDense, true> {
  using Layer = Fp8Tiles;
  using Head = DenseTiles;
};

using LayerTiles = TilesOf<kKind.format, kFp8>::Layer;
using HeadTiles = TilesOf<kKind.format, kFp8>::Head;

}  // namespace tilehound::streaming
