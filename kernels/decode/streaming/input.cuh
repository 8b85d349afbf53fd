// The inputs of products. They lie in scratch in the order in which the lanes take them, so that a warp reads
// whole lines straight into the tensor instruction's operand.
#pragma once

#include "decode/streaming/exchange.cuh"

namespace tilehound::streaming {

constexpr int kTokenTiles = kPlan.token_tiles;

// The chunks of K go to the warps in turn, so a warp's lie this far apart.
constexpr int kRoundK = kConsumerWarps * kChunkK;

// Chunk by chunk, and within one token by token.
__device__ __forceinline__ int input_index(u32 token, u32 k) {
  return (k / kChunkK * Config::tile_tokens + token) * kChunkK + k % kChunkK;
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
      const u16* first = input + input_index(token, threadIdx.x / 32 * kChunkK + 8 * lane_in_group()) +
                         k * Config::tile_tokens;
#pragma unroll
      for (int i = 0; i < kBatchK / kRoundK; ++i)
        chunks[i][tile] =
            ptx::load_relaxed(reinterpret_cast<const uint4*>(first + i * kRoundK * Config::tile_tokens));
    }
  }

  // For a warp, in the `left` elements of K from the batch's first on, a multiple of kMultiple.
  template <int kMultiple>
  __device__ __forceinline__ bool has_all(int left) const {
    u32 largest = 0;
#pragma unroll
    for (int i = 0; i < kBatchK / kRoundK * kTokenTiles; ++i) {
      const uint4 x = chunks[i / kTokenTiles][i % kTokenTiles];
      if (kMultiple % kBatchK == 0 || i / kTokenTiles * kRoundK + int(threadIdx.x / 32) * kChunkK < left)
        largest = __vimax3_u16x2(__vimax3_u16x2(largest, x.x, x.y), x.z, x.w);
    }
    return !__any_sync(~0U, largest >> 16 == 0xffff || (largest & 0xffff) == 0xffff);
  }
};

}  // namespace tilehound::streaming
