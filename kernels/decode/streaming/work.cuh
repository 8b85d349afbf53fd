// A block's share of each phase. Its producers and consumers both walk it, in the same order.
#pragma once

#include "decode/streaming/exchange.cuh"

namespace tilehound::streaming {

// A product, and this block's share of its outputs.
struct Product {
  int k;
  int tile_outputs;
  int first;
  int end;

  __device__ Product(u32 outputs, int k, int tile_outputs = kTileRows)
      : k(k),
        tile_outputs(tile_outputs),
        first(outputs * blockIdx.x / gridDim.x),
        end(outputs * (blockIdx.x + 1) / gridDim.x) {}
};

// Tiles go through K in groups of this many. On a whole GPU that is all of a block's share of h, if the
// registers allow.
constexpr int kOwnTiles = ceil_div(kKind.hidden, 128 * kTileRows);
constexpr int kGroupTiles = kOwnTiles * kPlan.token_tiles > 6 ? 3 : kOwnTiles;

// Half a layer: a norm and a product, attention or the gate, and a product that is added to the residual. The
// head is a last one with only the first of these. All take the same code, which so fits the instruction
// cache.
struct Sublayer {
  const DecodeParams& params;
  int number;

  __device__ bool exists() const { return number < 2 * params.layer_count + int{params.vocabulary > 0}; }
  __device__ bool is_head() const { return number == 2 * params.layer_count; }
  __device__ bool is_mlp() const { return number % 2 == 1; }
  __device__ int layer_number() const { return number / 2; }
  __device__ const DecodeLayer& layer() const { return params.layers[layer_number()]; }

  __device__ Sublayer next() const { return {params, number + 1}; }

  __device__ const u16* input() const { return static_cast<const u16*>(number == 0 ? params.x : params.y); }

  template <class T>
  __device__ T* in_area(int offset) const {
    return streaming::in_area<T>(params, layer_number(), offset);
  }
  __device__ u16* normed_input() const { return in_area<u16>(is_mlp() * kPlan.sublayer_bytes); }
  __device__ float* norm_sums() const {
    return in_area<float>(is_mlp() * kPlan.sublayer_bytes + kPlan.norm_sums_offset);
  }

  // Null after the last layer, if there is no head.
  __device__ const void* norm() const {
    return is_head() ? params.final_norm : is_mlp() ? layer().mlp_norm : layer().attention_norm;
  }
  __device__ const void* output_norm() const {
    return is_mlp() ? layer().mlp_output_norm : layer().attention_output_norm;
  }

  // A gated tile has 8 rows of the gate, and then the same of up.
  __device__ Product normed_product() const {
    return Product(is_head()  ? params.vocabulary
                   : is_mlp() ? kKind.intermediate
                              : kQkvWidth,
                   kKind.hidden, is_mlp() ? kTileRows / 2 : kTileRows);
  }
  __device__ Product residual_product() const {
    return Product(kKind.hidden, is_mlp() ? kKind.intermediate : kQueryWidth);
  }
};

// Some of the cached keys of one token, for kPlan.pack of its heads.
struct AttentionJob {
  int token;
  int head;
  int first_key;
  int end_key;
  bool has_new_key;  // The token's own, which is not in the cache yet.

  __device__ int kv_head() const { return head / (kKind.heads / kKind.kv_heads); }

  __device__ u16* cached(const DecodeParams& params, void* cache, int layer, int key) const {
    const CacheStrides& strides = params.cache_strides;
    return static_cast<u16*>(cache) + layer * strides.layer + token * strides.sequence +
           kv_head() * strides.head + i64{key} * kHeadSize;
  }
};

// Keys and values pass through the ring in blocks: a stage of keys, and then one of their values.
constexpr int kBlockKeys = kTileRows * kPlan.row_keys;

class AttentionJobs {
  static constexpr u32 kPacks = kKind.heads / kPlan.pack;
  static constexpr u32 kMostSplits = 32;  // One warp joins them.

 public:
  __device__ explicit AttentionJobs(const DecodeParams& params)
      : splits_(min(max(gridDim.x / (params.tokens * kPacks), 1U), kMostSplits)),
        count_(params.tokens * kPacks * splits_) {}

  __device__ int splits() const { return splits_; }
  __device__ int count() const { return count_; }
  __device__ int first_of(int token, int head) const {
    return (token * kPacks + head / kPlan.pack) * splits_;
  }

  __device__ AttentionJob job(u32 index, const DecodeLayer& layer) const {
    const u32 pack = index / splits_;
    const u32 split = index % splits_;
    const DecodeCursor& cursor = shared().cursors[pack / kPacks];
    const int end = max(cursor.slot, 0);
    const int reach = layer.window > 0 ? static_cast<int>(layer.window) - 1 : end;
    const int first = max(cursor.first_key, end - reach);
    const u32 share = ceil_div<u32>(end - first, splits_);
    return {.token = static_cast<int>(pack / kPacks),
            .head = static_cast<int>(pack % kPacks * kPlan.pack),
            .first_key = first + static_cast<int>(split * share),
            .end_key = min(first + static_cast<int>((split + 1) * share), end),
            .has_new_key = split + 1 == splits_};
  }

 private:
  u32 splits_;
  u32 count_;
};

// Whatever the cursors hold, the keys that they name lie in the cache. A slot outside it becomes -1.
__device__ __forceinline__ void read_cursors(const DecodeParams& params) {
  if (threadIdx.x >= params.tokens) return;
  DecodeCursor cursor = params.cursors[threadIdx.x];
  if (cursor.slot < 0 || cursor.slot >= params.capacity) cursor.slot = -1;
  cursor.first_key = max(min(cursor.first_key, cursor.slot), 0);
  shared().cursors[threadIdx.x] = cursor;
}

}  // namespace tilehound::streaming
