// The consumers' side of a product. The warps divide K: each holds its own part of the input in registers,
// and they add up their sums through shared memory.
#pragma once

#include "decode/streaming/tiles.cuh"

namespace tilehound::streaming {

// After the warps have added up a tile, a thread has the sum of this row for this token.
__device__ __forceinline__ int own_row() { return thread_index() % kTileRows; }
__device__ __forceinline__ int own_token() { return thread_index() / kTileRows; }

// A warp's sums of one tile. Two chains in all, because a product has to wait for the one before it.
template <class Tiles>
class TileSums {
  static constexpr int kChunks = Tiles::kStageK / kRoundK;
  static constexpr int kChains = 2 / kTokenTiles;  // Of each tile of tokens.

 public:
  // The stage is the input's `step`-th. `left` elements of K begin with it, a multiple of kMultiple.
  template <int kMultiple>
  __device__ __forceinline__ void add_stage(Ring& ring, const InputBatch& input, int step, int left,
                                            const char* origin) {
    const int stage = ring.take();
    const auto has = [&](int chunk) { return kMultiple % Tiles::kStageK == 0 || own_chunk_k(chunk) < left; };
    float partial[kTokenTiles][4] = {};
    const auto multiply = [&](int chunk, int half, const u32(&operand)[4]) {
#pragma unroll
      for (int i = 0; i < kTokenTiles; ++i) {
        const uint4 x = input.chunks[step * kChunks + chunk][i];
        ptx::mma<kType>(Tiles::kPromotes ? partial[i] : sums_[half % kChains][i], operand,
                        half == 0 ? x.x : x.z, half == 0 ? x.y : x.w);
      }
    };
    const auto promote = [&](float2 scales) {
#pragma unroll
      for (int i = 0; i < 4 * kTokenTiles; ++i) {
        float& sum = sums_[0][i / 4][i % 4];
        sum = fmaf(partial[i / 4][i % 4], i % 4 < 2 ? scales.x : scales.y, sum);
        partial[i / 4][i % 4] = 0;
      }
    };
    release_stage(stage, Tiles::read(in_shared<char>(stage * kStageBytes), origin, has, multiply, promote));
  }

  // Two buffers take turns, so one barrier is enough. Returns null to the warps that have no token.
  __device__ __forceinline__ const float* share(int& turn, int tokens) const {
    float* buffer = in_shared<float>(kPlan.reduction_offset) + turn * kConsumerWarps * kWarpFloats;
    turn ^= 1;
    float* own = buffer + thread_index() / 32 * kWarpFloats + 2 * lane_in_group() * kSumPitch;
#pragma unroll
    for (int i = 0; i < 4 * kTokenTiles; ++i) {
      float sum = sums_[0][i / 4][i % 4];
      if constexpr (kChains == 2) sum += sums_[1][i / 4][i % 4];
      own[(i / 4 * kTileColumns + i % 2) * kSumPitch + Tiles::row_of(i / 2 % 2)] = sum;
    }
    sync_consumers();
    return thread_index() / 32 * 2 < tokens ? buffer : nullptr;
  }

  static __device__ __forceinline__ float add_up(const float* buffer) {
    float total = 0;
#pragma unroll
    for (int warp = 0; warp < kConsumerWarps; ++warp)
      total += buffer[warp * kWarpFloats + own_token() * kSumPitch + own_row()];
    return total;
  }

 private:
  static constexpr int kWarpFloats = Config::tile_tokens * kSumPitch;

  float sums_[kChains][kTokenTiles][4] = {};
};

// The input passes through two sets of registers, one being loaded while the other is used. If all of it
// fits, it stays for all tiles.
//
// epilogue.weights(output) is a WeightRow. epilogue.fetch(output, exists) gives what it will need for a sum,
// and must not read the previous phase's results. epilogue.prepare() may. Whole warps call
// epilogue.finish(sum, fetched, output, exists).
template <int kMultiple, class Tiles, class Epilogue>
__device__ __forceinline__ void multiply(const Product& product, const u16* input, int tokens, Ring& ring,
                                         GridBarrier& grid, Epilogue& epilogue) {
  constexpr int kSteps = kBatchK / Tiles::kStageK;
  InputBatch batches[2] = {};
  const auto load = [&](InputBatch& batch, int k) {
    if (k < product.k) batch.load(input, k, tokens);
  };
  int turn = 0;
#pragma unroll 1
  for (int group = product.first; group < product.end; group += kGroupTiles * product.tile_outputs) {
    const auto first = [&](int tile) { return group + tile * product.tile_outputs; };
    const auto exists = [&](int tile) {
      return own_row() < min(product.end - first(tile), product.tile_outputs) && own_token() < tokens;
    };
    const bool reads_input = group == product.first || product.k > 2 * kBatchK;
    TileSums<Tiles> sums[kGroupTiles];
    // A warp's loads are waited for all together, so the next batch's start only once this one's have landed.
    const auto use = [&](InputBatch& batch, InputBatch& next, int k) {
      ptx::spin_until([&] {
        if (!reads_input || batch.has_all<kMultiple>(product.k - k)) return true;
        batch.load(input, k, tokens);
        return false;
      });
      if (k > 0) load(next, k + kBatchK);
#pragma unroll
      for (int i = 0; i < kGroupTiles * kSteps; ++i) {
        const int from = k + i % kSteps * Tiles::kStageK;
        if (i > 0 && (from >= product.k || first(i / kSteps) >= product.end)) continue;
        const char* origin =
            epilogue.weights(first(i / kSteps)).strip(product.k) + from / kLayout.depth * kLayout.bytes;
        sums[i / kSteps].template add_stage<kMultiple>(ring, batch, i % kSteps, product.k - from, origin);
      }
    };

    typename Epilogue::Fetched fetched[kGroupTiles];
    float factors[kGroupTiles];
#pragma unroll
    for (int tile = 0; tile < kGroupTiles; ++tile) {
      fetched[tile] = epilogue.fetch(first(tile) + own_row(), exists(tile));
      factors[tile] =
          Tiles::factor(epilogue.weights(min(first(tile) + own_row(), product.end - 1)), product.k);
    }
    grid.wait();
    if (reads_input) {
      batches[0].load(input, 0, tokens);
      load(batches[1], kBatchK);
    }
    if (group == product.first) epilogue.prepare();
#pragma unroll 1
    for (int k = 0; k < product.k; k += 2 * kBatchK) {
      use(batches[0], batches[1], k);
      if (k + kBatchK < product.k) use(batches[1], batches[0], k + kBatchK);
    }
#pragma unroll
    for (int tile = 0; tile < kGroupTiles; ++tile) {
      if (first(tile) >= product.end) break;
      if (const float* buffer = sums[tile].share(turn, tokens))
        epilogue.finish(factors[tile] * TileSums<Tiles>::add_up(buffer), fetched[tile],
                        first(tile) + own_row(), exists(tile));
    }
  }
}

}  // namespace tilehound::streaming
