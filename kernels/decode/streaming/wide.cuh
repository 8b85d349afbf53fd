// The consumers' side of a product with up to 64 tokens. They are the rows of wgmma, and come from scratch
// straight into its register operand, so all of shared memory is left to the weights. Each of the two
// warpgroups takes one of a stage's two slabs of K.
//
// Every block reads its K of the input once for a group of rows, from L2. So products with few rows are split
// along K, and the sums of the splits are sent rounded to the type, in the layout of an input.
#pragma once

#include "decode/streaming/input.cuh"
#include "decode/streaming/work.cuh"
#include "ptx/wgmma_registers.cuh"

namespace tilehound::streaming::wide {

constexpr int kBatchStages = kWideBatchK / kWideStageK;
constexpr int kSlabChunks = kWeightBoxK / kChunkK;
constexpr int kTiles = kGroupChunks * kChunkRows / kWideRows;

using TileSums = float[kWideRows / 2];
using Fragments = u32[kBatchStages][kWeightBoxK / 16][4];

__device__ __forceinline__ int own_slab() { return thread_index() / 128; }

// A lane has the sums of two tokens, and finishes the first. The other warpgroup has them in the other order.
__device__ __forceinline__ int token_of(int half) {
  return thread_index() / 32 % 4 * 16 + 8 * (half ^ own_slab()) + lane_group();
}

// A lane's part of kWideBatchK elements of every token.
class InputBatch {
 public:
  // Lanes without a token repeat the last. What lies past K is more of scratch, and is not used.
  __device__ __forceinline__ void load(const u16* input, int k, int tokens) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const u16* first = input + piece_index(min(token_of(half), tokens - 1), lane_in_group()) +
                         (k + own_slab() * kWeightBoxK) * kWideTokens;
#pragma unroll
      for (int i = 0; i < kBatchStages * kSlabChunks; ++i) {
        const int offset = (i / kSlabChunks * kWideStageK + i % kSlabChunks * kChunkK) * kWideTokens;
        pieces_[i][half] = ptx::load_relaxed(reinterpret_cast<const uint4*>(first + offset));
      }
    }
  }

  // For a warp, in its first `slabs`.
  __device__ __forceinline__ bool has_all(int slabs) const {
    u32 largest = 0;
#pragma unroll
    for (int i = 0; i < 2 * kBatchStages * kSlabChunks; ++i) {
      const uint4 x = pieces_[i / 2][i % 2];
      if (i / 2 / kSlabChunks < slabs) largest = __vimax3_u32(__vimax3_u32(largest, x.x, x.y), x.z, x.w);
    }
    return !__any_sync(~0U, largest == kUnwritten);
  }

  __device__ __forceinline__ void copy_to(Fragments& fragments) const {
#pragma unroll
    for (int i = 0; i < 2 * kBatchStages * kSlabChunks; ++i) {
      const uint4 x = pieces_[i / 2][i % 2];
      auto* const of_chunk = &fragments[i / 2 / kSlabChunks][i / 2 % kSlabChunks * 2];
      of_chunk[0][i % 2] = x.x, of_chunk[0][2 + i % 2] = x.y, of_chunk[1][i % 2] = x.z,
                      of_chunk[1][2 + i % 2] = x.w;
    }
  }

 private:
  uint4 pieces_[kBatchStages * kSlabChunks][2];
};

__device__ __forceinline__ void add_stage(TileSums& sums, const u32 (&input)[kWeightBoxK / 16][4], Ring& ring,
                                          u64 slab, bool has_slab) {
  const int stage = ring.take();
  if (has_slab) {
    const u64 weights = ptx::moved_descriptor(slab, common::uniform(stage) * (kStageBytes / 16));
    ptx::begin_products();
#pragma unroll
    for (int i = 0; i < kWeightBoxK / 16; ++i)
      ptx::wgmma_from_registers<kType, true>(sums, input[i], ptx::moved_descriptor(weights, 2 * i), true);
    ptx::commit_products();
    ptx::wait_for_products<0>();
#pragma unroll
    for (float& sum : sums) ptx::pin(sum);
  }
  Ring::release(stage);
}

// A lane's sums of its first token, in each chunk of a group.
using GroupSums = Piece[kGroupChunks];

// The warpgroups swap the sums of their second tokens. Two buffers take turns, so one barrier a chunk is
// enough.
__device__ __forceinline__ void add_up(GroupSums& totals, const TileSums (&sums)[kTiles], int chunks) {
  float2* const given = in_shared<float2>(kPlan.reduction_offset) + thread_index();
  const float2* const taken =
      in_shared<float2>(kPlan.reduction_offset) + (thread_index() ^ kConsumerThreads / 2);
#pragma unroll
  for (int chunk = 0; chunk < kGroupChunks; ++chunk) {
    const float* const own = &sums[chunk / 2][chunk % 2 * 16];
    const auto place = [&](int pair) { return (chunk % 2 * 4 + pair) * kConsumerThreads; };
    if (chunk < chunks) {
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) given[place(pair)] = {own[4 * pair + 2], own[4 * pair + 3]};
      sync_consumers();
    }
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      const float2 other = taken[place(pair)];
      totals[chunk][2 * pair] = own[4 * pair] + other.x;
      totals[chunk][2 * pair + 1] = own[4 * pair + 1] + other.y;
    }
  }
  sync_consumers();  // The buffers are free for the next use.
}

// Calls finish(totals, first, chunks) for each group, whose outputs begin with `first`, in the lanes that
// have a token. K is a multiple of kMultiple.
template <int kMultiple, class Finish>
__device__ __forceinline__ void multiply_in_groups(const Product& product, const u16* input, int tokens,
                                                   Ring& ring, GridBarrier& grid, Finish finish) {
  constexpr bool kWholeBatches = kMultiple % kWideBatchK == 0;
  const u64 slab = ptx::matrix_descriptor<2 * kWeightBoxK, 0>(
      common::shared_address(common::uniform(own_slab()) * 2 * kWideRows * kWeightBoxK));
  grid.wait();
#pragma unroll 1
  for (int group = product.first; group < product.end; group += kGroupChunks * product.tile_outputs) {
    const auto first = [&](int chunk) { return group + chunk * product.tile_outputs; };
    InputBatch next;
    next.load(input, product.first_k, tokens);
    TileSums sums[kTiles];
#pragma unroll
    for (int i = 0; i < kTiles * kWideRows / 2; ++i) sums[i / (kWideRows / 2)][i % (kWideRows / 2)] = 0;
#pragma unroll 1
    for (int k = product.first_k; k < product.end_k; k += kWideBatchK) {
      const int left = kWholeBatches ? kWideBatchK : product.end_k - k;
      const int slabs = kWholeBatches ? kBatchStages : ceil_div(left - own_slab() * kWeightBoxK, kWideStageK);
      ptx::spin_until([&] {
        if (next.has_all(slabs)) return true;
        next.load(input, k, tokens);
        return false;
      });
      Fragments fragments;
      next.copy_to(fragments);
      if (k + kWideBatchK < product.end_k) next.load(input, k + kWideBatchK, tokens);
#pragma unroll
      for (int i = 0; i < kTiles * kBatchStages; ++i) {
        const int step = i % kBatchStages;
        if (first(i / kBatchStages * 2) < product.end && step * kWideStageK < left)
          add_stage(sums[i / kBatchStages], fragments[step], ring, slab, step < slabs);
      }
    }
    const int chunks = ceil_div<u32>(product.end - group, product.tile_outputs);
    GroupSums totals;
    add_up(totals, sums, chunks);
    if (token_of(0) < tokens) finish(totals, group, chunks);
  }
}

__device__ __forceinline__ void send_split(u16* sums, const GroupSums& totals, int first, int chunks) {
  u16* const place = sums + piece_index(token_of(0), first / 8 + lane_in_group());
#pragma unroll
  for (int chunk = 0; chunk < kGroupChunks; ++chunk) {
    if (chunk < chunks) send(place + chunk * kChunkRows * kWideTokens, totals[chunk]);
  }
}

__device__ __forceinline__ void send_gated(u16* input, const GroupSums& totals, int first, int chunks) {
  const int token = token_of(0);
  const int output = first + 2 * lane_in_group();
  u16* const places[] = {input + input_index(token, output),
                         input + input_index(token, output + kChunkRows / 2)};
#pragma unroll
  for (int chunk = 0; chunk < kGroupChunks; ++chunk) {
    const Piece& sums = totals[chunk];
    const auto pair = [&](int i) {
      return ptx::narrow_pair<kType>(gated(sums[i], sums[i + 4]), gated(sums[i + 1], sums[i + 5]));
    };
    u16* const place = places[chunk % 2] + chunk / 2 * kChunkK * kWideTokens;
    if (chunk < chunks) ptx::store_relaxed(reinterpret_cast<uint2*>(place), {pair(0), pair(2)});
  }
}

// The loader has moved a box back if the vocabulary ends within it.
__device__ __forceinline__ void store_logits(const DecodeParams& params, GroupSums& totals, int first,
                                             int chunks) {
  const int row = token_of(0) * params.vocabulary;
#pragma unroll 1
  for (int chunk = 0; chunk < min(chunks, kGroupChunks); ++chunk) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int box = first + chunk * kChunkRows + i / 4 * kWeightBoxRows;
      const int output = min(box, params.vocabulary - kWeightBoxRows) + column_of(lane_in_group(), i % 4);
      if (output >= box) ptx::store_element<kType>(params.logits, row + output, totals[0][i]);
    }
    // Unrolled, this loop would crowd the instruction cache.
#pragma unroll
    for (int i = 8; i < 8 * kGroupChunks; ++i) totals[i / 8 - 1][i % 8] = totals[i / 8][i % 8];
  }
}

__device__ __forceinline__ void multiply_normed(const Sublayer& sublayer, Ring& ring, GridBarrier& grid) {
  const Product product = sublayer.normed_product();
  const auto finish = [&](GroupSums& totals, int first, int chunks) {
    if (sublayer.is_mlp())
      return send_gated(sublayer.in_area<u16>(kPlan.gated_offset), totals, first, chunks);
    if (sublayer.is_head()) return store_logits(sublayer.params, totals, first, chunks);
    send_split(sublayer.in_area<u16>(kPlan.qkv_offset) + product.split * kQkvWidth * kWideTokens, totals,
               first, chunks);
  };
  multiply_in_groups<kKind.hidden>(product, sublayer.normed_input(), sublayer.params.tokens, ring, grid,
                                   finish);
}

__device__ __forceinline__ void multiply_residual(const Sublayer& sublayer, Ring& ring, GridBarrier& grid) {
  const Product product = sublayer.residual_product();
  const auto finish = [&](const GroupSums& totals, int first, int chunks) {
    u16* const sums = norm_sums<u16>(sublayer.params, sublayer.number + 1);
    send_split(sums + product.split * kKind.hidden * kWideTokens, totals, first, chunks);
  };
  multiply_in_groups<kResidualMultiple>(product, sublayer.residual_input(), sublayer.params.tokens, ring,
                                        grid, finish);
}

}  // namespace tilehound::streaming::wide
