// The consumers' side of a product. The warps divide K: each holds its own part of the input in registers,
// and they add up their sums through shared memory.
#pragma once

#include "decode/streaming/tiles.cuh"

namespace tilehound::streaming {

// After the warps have added up a tile, a thread has the sum of this row in this column.
__device__ __forceinline__ int own_row() { return thread_index() % kTileRows; }
__device__ __forceinline__ int own_column() { return thread_index() / kTileRows; }

// A tile's sums take a place of 1 << bits columns in shared memory, one for each token. Few tokens leave
// places for later groups of tiles. Different warps then finish those groups at once, and none is held up
// after each.
struct Columns {
  int bits = kTokenTiles + 2;

  // There are only two pages, so a larger group is finished before the next begins.
  static __device__ Columns narrowest(int tokens) {
    return kGroupTiles <= 2 ? Columns{32 - __clz(tokens - 1)} : Columns{};
  }

  __device__ int width() const { return 1 << bits; }
  __device__ int places() const { return Config::tile_tokens >> bits; }
  __device__ int own_place() const { return own_column() >> bits; }
  __device__ int own_token() const { return own_column() & (width() - 1); }
  __device__ bool has_token(int tokens) const {
    return own_column() < Config::tile_tokens && own_token() < tokens;
  }
};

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

  // The sums of the first `columns` tokens go to one of two pages, from `first_column` on.
  __device__ __forceinline__ void share(int page, int first_column, int columns) const {
    float* own =
        page_at(page) + thread_index() / 32 * kWarpFloats + (first_column + 2 * lane_in_group()) * kSumPitch;
#pragma unroll
    for (int i = 0; i < 4 * kTokenTiles; ++i) {
      float sum = sums_[0][i / 4][i % 4];
      if constexpr (kChains == 2) sum += sums_[1][i / 4][i % 4];
      const int column = i / 4 * kTileColumns + i % 2;
      if (column + 2 * lane_in_group() < columns) own[column * kSumPitch + Tiles::row_of(i / 2 % 2)] = sum;
    }
  }

  static __device__ __forceinline__ float add_up(int page) {
    float total = 0;
#pragma unroll
    for (int warp = 0; warp < kConsumerWarps; ++warp)
      total += page_at(page)[warp * kWarpFloats + own_column() * kSumPitch + own_row()];
    return total;
  }

 private:
  static constexpr int kWarpFloats = Config::tile_tokens * kSumPitch;

  static __device__ float* page_at(int page) {
    return in_shared<float>(kPlan.reduction_offset) + page * kConsumerWarps * kWarpFloats;
  }

  float sums_[kChains][kTokenTiles][4] = {};
};

// The input passes through two sets of registers, one being loaded while the other is used. If all of it
// fits, it stays for all tiles.
//
// epilogue.columns() are its Columns, and epilogue.weights(output) is a WeightRow.
// epilogue.fetch(output, exists) gives what it will need for a sum, and must not read the previous phase's
// results. epilogue.request() may start loads of those, for which epilogue.prepare() waits. Whole warps call
// epilogue.finish(sum, fetched, output, exists).
template <int kMultiple, class Tiles, class Epilogue>
__device__ __forceinline__ void multiply(const Product& product, const u16* input, int tokens, Ring& ring,
                                         GridBarrier& grid, Epilogue& epilogue) {
  constexpr int kSteps = kBatchK / Tiles::kStageK;
  InputBatch batches[2] = {};
  const auto load = [&](InputBatch& batch, int k) {
    if (k < product.k) batch.load(input, k, tokens);
  };
  const Columns columns = epilogue.columns();
  const int group_outputs = kGroupTiles * product.tile_outputs;
  typename Epilogue::Fetched fetched[kGroupTiles];
  float factors[kGroupTiles];
  int place = 0;
#pragma unroll 1
  for (int group = product.first; group < product.end; group += group_outputs) {
    const auto first = [&](int tile) { return group + tile * product.tile_outputs; };
    const auto own_output = [&](int tile) {
      return first(tile) + (columns.own_place() - place) * group_outputs + own_row();
    };
    const auto exists = [&](int tile) {
      return columns.has_token(tokens) && own_row() < product.tile_outputs && own_output(tile) < product.end;
    };
    const bool reads_input = group == product.first || product.k > 2 * kBatchK;
    TileSums<Tiles> sums[kGroupTiles];
    // A warp's loads are waited for all together, so the next batch's start only once this one's have landed.
    // If the first was late, the second was read too early as well.
    const auto use = [&](InputBatch& batch, InputBatch& next, int k) {
      bool was_late = false;
      ptx::spin_until([&] {
        if (!reads_input || batch.has_all<kMultiple>(product.k - k)) return true;
        was_late = true;
        batch.load(input, k, tokens);
        return false;
      });
      if (k > 0 || was_late) load(next, k + kBatchK);
      if (k == 0 && group == product.first) epilogue.request();
#pragma unroll
      for (int i = 0; i < kGroupTiles * kSteps; ++i) {
        const int from = k + i % kSteps * Tiles::kStageK;
        if (i > 0 && (from >= product.k || first(i / kSteps) >= product.end)) continue;
        const char* origin =
            epilogue.weights(first(i / kSteps)).strip(product.k) + from / kLayout.depth * kLayout.bytes;
        sums[i / kSteps].template add_stage<kMultiple>(ring, batch, i % kSteps, product.k - from, origin);
      }
    };

#pragma unroll
    for (int tile = 0; tile < kGroupTiles && place == 0; ++tile) {
      fetched[tile] = epilogue.fetch(own_output(tile), exists(tile));
      factors[tile] = Tiles::factor(epilogue.weights(min(own_output(tile), product.end - 1)), product.k);
    }
    grid.wait();
    if (reads_input) {
      batches[0].load(input, 0, tokens);
      load(batches[1], kBatchK);
    }
#pragma unroll 1
    for (int k = 0; k < product.k; k += 2 * kBatchK) {
      use(batches[0], batches[1], k);
      if (k + kBatchK < product.k) use(batches[1], batches[0], k + kBatchK);
    }
    if (group == product.first) epilogue.prepare();
#pragma unroll
    for (int pair = 0; pair < kGroupTiles; pair += 2) {
      if (first(pair) >= product.end) break;
      const int end = min(pair + 2, kGroupTiles);
      if (place == 0 && (pair > 0 || group > product.first)) sync_consumers();  // The pages have been read.
#pragma unroll
      for (int tile = pair; tile < end; ++tile)
        sums[tile].share(tile % 2, place * columns.width(), columns.width());
      if (place + 1 < columns.places() && group + group_outputs < product.end) break;
      sync_consumers();
      if (!__any_sync(~0U, exists(pair))) continue;
      float totals[2];
#pragma unroll
      for (int tile = pair; tile < end; ++tile)
        totals[tile % 2] = factors[tile] * TileSums<Tiles>::add_up(tile % 2);
#pragma unroll
      for (int tile = pair; tile < end; ++tile)
        epilogue.finish(totals[tile % 2], fetched[tile], own_output(tile), exists(tile));
    }
    place = (place + 1) & (columns.places() - 1);
  }
}

}  // namespace tilehound::streaming
