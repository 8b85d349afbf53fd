// The consumers' side of a product. The warps divide K: each holds its own part of the input in registers,
// and they add up their sums through shared memory. Within a chunk, weights and input alike are taken in the
// order in which a lane's 16 bytes hold them, which is not the instruction's and does not matter to a sum.
#pragma once

#include "decode/streaming/work.cuh"
#include "ptx/mma.cuh"
#include "ptx/pairs.cuh"

namespace tilehound::streaming {

constexpr int kTokenTiles = kPlan.token_tiles;

// The chunks go to the warps in turn, so a warp's lie this far apart. A lane has 8 elements of each.
constexpr int kRoundK = kConsumerWarps * kChunkK;

__device__ __forceinline__ int own_k() { return threadIdx.x / 32 * kChunkK + 8 * lane_in_group(); }

// Whether the warp's chunk lies within the `left` elements of K that this step and the later ones have. That
// is known to be a multiple of kMultiple.
template <int kMultiple>
__device__ __forceinline__ bool has_chunk(int chunk, int left) {
  if (kMultiple % Config::tile_k == 0) return true;
  if (kMultiple % kRoundK == 0 || (chunk + 1) * kRoundK <= left) return chunk * kRoundK < left;
  return chunk * kRoundK + int(threadIdx.x / 32) * kChunkK < left;
}

// `upper` and `lower` are a lane's two rows.
__device__ __forceinline__ void multiply_chunk(float (&sums)[4], uint4 upper, uint4 lower, uint4 x) {
  ptx::mma<kType>(sums, {upper.x, lower.x, upper.y, lower.y}, x.x, x.y);
  ptx::mma<kType>(sums, {upper.z, lower.z, upper.w, lower.w}, x.z, x.w);
}

// Where a lane's elements begin in an input. Lanes without one repeat the last, and their sums are dropped.
struct InputRows {
  const u16* rows[kTokenTiles];

  __device__ __forceinline__ InputRows(const void* input, int k, int tokens) {
#pragma unroll
    for (int i = 0; i < kTokenTiles; ++i)
      rows[i] =
          static_cast<const u16*>(input) + min(i * kTileColumns + lane_group(), tokens - 1) * k + own_k();
  }

  __device__ uint4 load(int tile, int k) const {
    return __ldcg(reinterpret_cast<const uint4*>(rows[tile] + k));
  }
};

// A lane's part of the input in one step.
struct Slice {
  uint4 x[kPlan.chunks][kTokenTiles];
};

// After the warps have added up a tile, each of the first threads has one of its sums.
struct TileElement {
  int row = threadIdx.x / 4 % 32 / 4 + threadIdx.x / 2 % 2 * 8;
  int token = threadIdx.x / 128 * kTileColumns + threadIdx.x / 4 % 4 * 2 + threadIdx.x % 2;
};

// A warp's sums of one tile. Two chains, because a product has to wait for the one before it.
class TileSums {
 public:
  template <int kMultiple>
  __device__ __forceinline__ void add_stage(Ring& ring, const Slice& slice, int left) {
    const int stage = ring.take();
    const char* rows =
        in_shared<char>(stage * kPlan.stage_bytes + lane_group() * kPlan.weight_pitch + 2 * own_k());
    u32 loaded = 0;
#pragma unroll
    for (int chunk = 0; chunk < kPlan.chunks; ++chunk) {
      if (!has_chunk<kMultiple>(chunk, left)) break;
      const uint4 upper = *reinterpret_cast<const uint4*>(rows + 2 * chunk * kRoundK);
      const uint4 lower =
          *reinterpret_cast<const uint4*>(rows + 2 * chunk * kRoundK + 8 * kPlan.weight_pitch);
      loaded ^= upper.x ^ lower.x;
#pragma unroll
      for (int i = 0; i < kTokenTiles; ++i)
        multiply_chunk(sums_[chunk % 2][i], upper, lower, slice.x[chunk][i]);
    }
    release_stage(stage, loaded);
  }

  // Returns the thread's TileElement. Two buffers take turns, so one barrier is enough.
  __device__ __forceinline__ float add_up(int& turn) const {
    constexpr int kElements = kTileRows * Config::tile_tokens;
    float* buffer = in_shared<float>(kPlan.reduction_offset) + turn * kConsumerWarps * kElements;
    turn ^= 1;
#pragma unroll
    for (int i = 0; i < kTokenTiles; ++i) {
      const auto sum = [&](int j) { return sums_[0][i][j] + sums_[1][i][j]; };
      reinterpret_cast<float4*>(buffer + threadIdx.x / 32 * kElements)[32 * i + lane_index()] = {
          sum(0), sum(1), sum(2), sum(3)};
    }
    sync_consumers();
    float total = 0;
#pragma unroll
    for (int warp = 0; warp < kConsumerWarps; ++warp)
      total += buffer[warp * kElements + threadIdx.x % kElements];
    return total;
  }

 private:
  float sums_[2][kTokenTiles][4] = {};
};

// Of a token, once the warps have shared their squares.
__device__ __forceinline__ float inverse_rms_of(int token, const DecodeParams& params) {
  float squares = 0;
#pragma unroll
  for (int warp = 0; warp < kConsumerWarps; ++warp) squares += shared().squares[warp][token];
  return inverse_rms(squares, kKind.hidden, params);
}

// RMSNorm commutes with the product: the input is multiplied by the norm's weight, and the sums by the
// inverse RMS. f16 has too little range for that alone, so its input is first brought near 1 by a power of
// two.
class NormedInput {
 public:
  static constexpr int kSteps = ceil_div(kKind.hidden, Config::tile_k);

  __device__ __forceinline__ NormedInput(const DecodeParams& params, const void* h, Ring& ring) {
    const InputRows input(h, kKind.hidden, params.tokens);
    for_each_chunk([&](uint4& x, int k, int tile) {
      x = has_chunk<kKind.hidden>(0, kKind.hidden - k) ? input.load(tile, k) : uint4{};
    });
    share_squares();
    if constexpr (kType == Dtype::kF16) {
      sync_consumers();
      uint4 powers[kTokenTiles];
#pragma unroll
      for (int i = 0; i < kTokenTiles; ++i) {
        const float power = power_of_two(inverse_rms_of(i * kTileColumns + lane_group(), params));
        const u32 pair = ptx::narrow_pair<kType>(power, power);
        powers[i] = {pair, pair, pair, pair};
      }
      for_each_chunk([&](uint4& x, int, int tile) { x = times(x, powers[tile], 0); });
    }
    const int stage = ring.take();
    const u32 keep = params.norm_offset != 0 ? ~0U : 0;
    const uint4* weights = in_shared<uint4>(stage * kPlan.stage_bytes + 2 * own_k());
    u32 loaded = 0;
    for_each_chunk([&](uint4& x, int k, int tile) {
      x = times(x, weights[k / 8], keep);
      loaded ^= tile == 0 ? x.x : 0;
    });
    release_stage(stage, loaded);
  }

  __device__ const Slice& slice(int step) const { return slices_[step]; }

  // What is left to multiply a token's sums by. Only after a tile has been added up.
  static __device__ __forceinline__ float factor(int token, const DecodeParams& params) {
    const float whole = inverse_rms_of(token % Config::tile_tokens, params);
    return kType == Dtype::kF16 ? whole * ptx::reciprocal(power_of_two(whole)) : whole;
  }

 private:
  template <class Visit>
  __device__ __forceinline__ void for_each_chunk(Visit visit) {
#pragma unroll
    for (int i = 0; i < kSteps * kPlan.chunks * kTokenTiles; ++i) {
      const int step = i / kTokenTiles / kPlan.chunks;
      const int chunk = i / kTokenTiles % kPlan.chunks;
      if (step * Config::tile_k + chunk * kRoundK < kKind.hidden)
        visit(slices_[step].x[chunk][i % kTokenTiles], step * Config::tile_k + chunk * kRoundK,
              i % kTokenTiles);
    }
  }

  // They are the diagonal of the input's product with itself.
  __device__ __forceinline__ void share_squares() {
    float sums[2][kTokenTiles][4] = {};
    for_each_chunk([&](uint4 x, int k, int tile) { multiply_chunk(sums[k / kRoundK % 2][tile], x, x, x); });
#pragma unroll
    for (int i = 0; i < kTokenTiles; ++i) {
      const float own = lane_group() % 2 == 0 ? sums[0][i][0] + sums[1][i][0] : sums[0][i][1] + sums[1][i][1];
      if (lane_in_group() == lane_group() / 2)
        shared().squares[threadIdx.x / 32][i * kTileColumns + lane_group()] = own;
    }
  }

  // x * factors, plus the bits of x that `keep` leaves.
  static __device__ __forceinline__ uint4 times(uint4 x, uint4 factors, u32 keep) {
    const auto pair = [&](u32 a, u32 b) { return ptx::fma_pair<kType>(a, b, a & keep); };
    return {pair(x.x, factors.x), pair(x.y, factors.y), pair(x.z, factors.z), pair(x.w, factors.w)};
  }

  static __device__ __forceinline__ float power_of_two(float near) {
    return __uint_as_float(__float_as_uint(fminf(fmaxf(near, 0x1p-14F), 0x1p15F)) & 0x7f800000);
  }

  Slice slices_[kSteps];
};

// Calls finish(sum, output, token, exists) in every thread, for each tile.
template <class Finish>
__device__ __forceinline__ void multiply_normed(const Product& product, const DecodeParams& params,
                                                const void* h, Ring& ring, GridBarrier& grid, Finish finish) {
  grid.wait();
  const NormedInput input(params, h, ring);
  const TileElement own;
  int turn = 0;
#pragma unroll 1
  for (int tile = product.first; tile < product.end; tile += product.tile_outputs) {
    TileSums sums;
#pragma unroll
    for (int step = 0; step < NormedInput::kSteps; ++step)
      sums.add_stage<kKind.hidden>(ring, input.slice(step), kKind.hidden - step * Config::tile_k);
    const float sum = sums.add_up(turn);
    const bool exists = own.row < min(product.end - tile, product.tile_outputs) && own.token < params.tokens;
    finish(sum * NormedInput::factor(own.token, params), tile + own.row, own.token, exists);
  }
}

// y = h + input @ weights^T, or the product alone into scratch if a norm comes next. The input passes through
// two sets of registers, one being loaded while the other is used.
__device__ __forceinline__ void multiply_and_add(const Product& product, const DecodeParams& params,
                                                 const u16* input, const void* h, Ring& ring,
                                                 GridBarrier& grid) {
  constexpr int kBatch = kBatchK / Config::tile_k;
  constexpr int kMultiple = kQueryWidth | kKind.intermediate;  // A power of two that divides it divides both.
  const InputRows rows(input, product.k, params.tokens);
  const TileElement own;
  int turn = 0;
  grid.wait();
#pragma unroll 1
  for (int group = product.first; group < product.end; group += kGroupTiles * kTileRows) {
    const auto has_tile = [&](int tile) { return group + tile * kTileRows < product.end; };
    const auto index = [&](int tile) {
      return own.token * kKind.hidden + group + tile * kTileRows + own.row;
    };
    const auto exists = [&](int tile) {
      return group + tile * kTileRows + own.row < product.end && own.token < params.tokens;
    };
    TileSums sums[kGroupTiles];
    Slice slices[2][kBatch];
    // What lies past K is more of scratch, and is not used.
    const auto load = [&](Slice(&batch)[kBatch], int k) {
      if (k >= product.k) return;
#pragma unroll
      for (int i = 0; i < kBatch * kPlan.chunks * kTokenTiles; ++i) {
        const int chunk = i / kTokenTiles;
        batch[chunk / kPlan.chunks].x[chunk % kPlan.chunks][i % kTokenTiles] =
            rows.load(i % kTokenTiles, k + chunk * kRoundK);
      }
    };
    // A warp's loads are waited for all together, so the next batch's start only once this one's have landed.
    const auto use = [&](const Slice(&batch)[kBatch], Slice(&next)[kBatch], int k) {
#pragma unroll
      for (int i = 0; i < kBatch * kGroupTiles; ++i) {
        const int left = product.k - k - i / kGroupTiles * Config::tile_k;
        if (i == 0 || (left > 0 && has_tile(i % kGroupTiles)))
          sums[i % kGroupTiles].add_stage<kMultiple>(ring, batch[i / kGroupTiles], left);
        if (i == 0 && k > 0) load(next, k + kBatchK);
      }
    };

    load(slices[0], 0);
    load(slices[1], kBatchK);
    u16 residuals[kGroupTiles];
#pragma unroll
    for (int tile = 0; tile < kGroupTiles; ++tile)
      residuals[tile] = exists(tile) ? __ldcg(static_cast<const u16*>(h) + index(tile)) : 0;
#pragma unroll 1
    for (int k = 0; k < product.k; k += 2 * kBatchK) {
      use(slices[0], slices[1], k);
      if (k + kBatchK < product.k) use(slices[1], slices[0], k + kBatchK);
    }
#pragma unroll
    for (int tile = 0; tile < kGroupTiles; ++tile) {
      if (!has_tile(tile)) break;
      const float sum = sums[tile].add_up(turn);
      if (!exists(tile)) continue;
      if constexpr (kKind.output_norms) {
        in_scratch<float>(params, kPlan.sums_offset)[index(tile)] = sum;
      } else {
        ptx::store_element<kType>(params.y, index(tile), sum + ptx::widen<kType>(residuals[tile]));
      }
    }
  }
}

// y = h + norm(what multiply_and_add left in scratch), with a block for each token.
__device__ __forceinline__ void normalise_and_add(const DecodeParams& params, const void* weights,
                                                  const void* h, GridBarrier& grid) {
  constexpr int kLaps = ceil_div(kKind.hidden, kConsumerThreads);
#pragma unroll 1
  for (int token = blockIdx.x; token < params.tokens; token += gridDim.x) {
    grid.wait();
    float terms[kLaps] = {};
    float residuals[kLaps] = {};
    float squares = 0;
#pragma unroll
    for (int lap = 0; lap < kLaps; ++lap) {
      const int column = lap * kConsumerThreads + threadIdx.x;
      if (column >= kKind.hidden) break;
      const float sum = __ldcg(in_scratch<float>(params, kPlan.sums_offset) + token * kKind.hidden + column);
      residuals[lap] = ptx::widen<kType>(__ldcg(static_cast<const u16*>(h) + token * kKind.hidden + column));
      terms[lap] = sum * (ptx::load_element<kType>(weights, column) + params.norm_offset);
      squares = fmaf(sum, sum, squares);
    }
    squares = sum_across_lanes(squares);
    if (lane_index() == 0) shared().squares[threadIdx.x / 32][token] = squares;
    sync_consumers();
    const float factor = inverse_rms_of(token, params);
#pragma unroll
    for (int lap = 0; lap < kLaps; ++lap) {
      const int column = lap * kConsumerThreads + threadIdx.x;
      if (column < kKind.hidden)
        ptx::store_element<kType>(params.y, token * kKind.hidden + column,
                                  fmaf(terms[lap], factor, residuals[lap]));
    }
  }
}

}  // namespace tilehound::streaming
