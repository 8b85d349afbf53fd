// The inputs of products. They lie in scratch in the order in which the lanes take them, so that a warp reads
// whole lines straight into the tensor instruction's operand.
#pragma once

#include "decode/streaming/exchange.cuh"

namespace tilehound::streaming {

constexpr int kTokenTiles = kPlan.token_tiles;

// The tensor instructions want every fourth pair of a chunk in a lane. Only dense weights that a lane reads
// for itself can do without that order.
constexpr bool kPermuted = kWide || kPacked;

// The chunks of K go to the warps in turn, and with quantised weights two at a time.
constexpr int kRoundK = kConsumerWarps * kChunkK;

__device__ __forceinline__ int own_chunk_k(int i) {
  const int warp = thread_index() / 32;
  return kQuantised ? i / 2 * 2 * kRoundK + (2 * warp + i % 2) * kChunkK : i * kRoundK + warp * kChunkK;
}

// Chunk by chunk, and within one token by token, in four pieces.
__device__ __forceinline__ int piece_index(u32 token, u32 piece) {
  return (piece / 4 * Config::tile_tokens + token) * kChunkK + piece % 4 * 8;
}

__device__ __forceinline__ int column_of(u32 piece, int element) {
  return kPermuted ? piece / 4 * kChunkK + element / 2 * 8 + piece % 4 * 2 + element % 2
                   : 8 * piece + element;
}

// The other way: 8 times its piece, plus its element.
__device__ __forceinline__ u32 position_of(u32 k) {
  return kPermuted ? k / kChunkK * kChunkK + k / 2 % 4 * 8 + k / 8 % 4 * 2 + k % 2 : k;
}

__device__ __forceinline__ int input_index(u32 token, u32 k) {
  return (k / kChunkK * Config::tile_tokens + token) * kChunkK + position_of(k % kChunkK);
}

// A lane's part of kBatchK elements of every token.
struct InputBatch {
  uint4 chunks[kBatchK / kRoundK][kTokenTiles];

  // Lanes without a token repeat the last, and their sums are dropped. What lies past K is more of scratch,
  // and is not used.
  __device__ __forceinline__ void load(const u16* input, int k, int tokens) {
#pragma unroll
    for (int tile = 0; tile < kTokenTiles; ++tile) {
      const int token = min(tile * kTileColumns + lane_group(), tokens - 1);
      const u16* first =
          input + piece_index(token, lane_in_group()) + (k + own_chunk_k(0)) * Config::tile_tokens;
#pragma unroll
      for (int i = 0; i < kBatchK / kRoundK; ++i)
        chunks[i][tile] = ptx::load_relaxed(
            reinterpret_cast<const uint4*>(first + (own_chunk_k(i) - own_chunk_k(0)) * Config::tile_tokens));
    }
  }

  // For a warp, in the `left` elements of K from the batch's first on, a multiple of kMultiple.
  template <int kMultiple>
  __device__ __forceinline__ bool has_all(int left) const {
    u32 largest = 0;
#pragma unroll
    for (int i = 0; i < kBatchK / kRoundK * kTokenTiles; ++i) {
      const uint4 x = chunks[i / kTokenTiles][i % kTokenTiles];
      if (kMultiple % kBatchK == 0 || own_chunk_k(i / kTokenTiles) < left)
        largest = __vimax3_u16x2(__vimax3_u16x2(largest, x.x, x.y), x.z, x.w);
    }
    return !__any_sync(~0U, largest >> 16 == 0xffff || (largest & 0xffff) == 0xffff);
  }
};

}  // namespace tilehound::streaming
