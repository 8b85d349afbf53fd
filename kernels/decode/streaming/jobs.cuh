// How attention is divided among the blocks, and where its keys lie.
#pragma once

#include "decode/streaming/block.cuh"

namespace tilehound::streaming {

// Keys and values pass through the ring in blocks: a stage of keys, and then one of their values. Paged, one
// stage has both.
constexpr int kBlockKeys = kTileRows * kPlan.row_keys;
constexpr int kProducerKeys = kProducerRows * kPlan.row_keys;
constexpr int kBlockStages = kPaged ? 1 : 2;

constexpr u32 kPacks = kKind.heads / kPlan.pack;
constexpr u32 kMostSplits = 32;  // One warp joins them.

// Some of the cached keys of one token, for kPlan.pack of its heads.
struct AttentionJob {
  int token;
  int head;
  int first_key;
  int end_key;
  int hidden_keys;   // So many at the start are not seen. They keep a producer's keys within one page.
  int part;          // -1 if it has all of its token's keys.
  bool has_new_key;  // The token's own, which is not in the cache yet.

  __device__ int kv_head() const { return head / (kKind.heads / kKind.kv_heads); }

  // As the table has it. A dense cache has one page for each token.
  __device__ int page_of(const DecodeParams& params, int key) const {
    const PageTable& table = params.page_table;
    return kPaged ? __ldg(table.entries + token * table.stride + table.page_size.quotient(key)) : token;
  }

  __device__ u16* cached(const DecodeParams& params, int layer, int page, int key, bool value) const {
    const CacheStrides& strides = params.cache_strides;
    const PageTable& table = params.page_table;
    if constexpr (kPaged) {
      page = min(max(page, 0), table.pages - 1);
      key -= table.page_size.quotient(key) * table.page_size.value;
    }
    u16* const cache = kPaged ? static_cast<u16*>(params.k_cache) + value * kHeadSize
                              : static_cast<u16*>(value ? params.v_cache : params.k_cache);
    return cache + layer * strides.layer + page * strides.sequence + kv_head() * strides.head +
           i64{key} * kKind.key_stride();
  }
};

// The jobs go from long to short, and every other round of them runs backwards, which evens out the blocks.
__device__ __forceinline__ u32 next_job(u32 index) { return index + 2 * (gridDim.x - index % gridDim.x) - 1; }

__device__ __forceinline__ AttentionJob attention_job(u32 index, const DecodeLayer& layer) {
  int place = 0;
#pragma unroll
  for (int step = Config::tile_tokens / 2; step > 0; step /= 2)
    place += shared().splits[place + step].first_job <= index ? step : 0;
  const TokenSplits splits = shared().splits[place];
  const u32 own = index - splits.first_job;
  const u32 split = own % splits.count;

  constexpr int kAlignment = kPaged ? kProducerKeys : 1;
  const DecodeCursor& cursor = shared().cursors[splits.token];
  const int end = max(cursor.slot, 0);
  const int reach = layer.window > 0 ? static_cast<int>(layer.window) - 1 : end;
  const int seen = max(cursor.first_key, end - reach);
  const int first = seen == end ? end : seen / kAlignment * kAlignment;
  const u32 share = ceil_div<u32>(end - first, splits.count * kAlignment) * kAlignment;
  const int first_key = first + static_cast<int>(split * share);
  return {.token = splits.token,
          .head = static_cast<int>(own / splits.count * kPlan.pack),
          .first_key = first_key,
          .end_key = min(first_key + static_cast<int>(share), end),
          .hidden_keys = kPaged && split == 0 ? seen - first : 0,
          .part = splits.count > 1 ? static_cast<int>(index) : -1,
          .has_new_key = split + 1 == splits.count};
}

// Whatever the cursors hold, the keys that they name lie in the cache. A slot outside it becomes -1.
__device__ __forceinline__ DecodeCursor read_cursor(const DecodeParams& params, int token) {
  DecodeCursor cursor = params.cursors[token];
  if (cursor.slot < 0 || cursor.slot >= params.capacity) cursor.slot = -1;
  cursor.first_key = max(min(cursor.first_key, cursor.slot), 0);
  return cursor;
}

__device__ __forceinline__ u32 length_of(int token) {
  const DecodeCursor& cursor = shared().cursors[token];
  return max(cursor.slot - cursor.first_key, 0);
}

// Among the call's tokens, from the most keys to the fewest.
__device__ __forceinline__ int place_of(const DecodeParams& params, int token) {
  const u32 own = length_of(token);
  int place = 0;
#pragma unroll 4
  for (int other = 0; other < params.tokens; ++other) place += length_of(other) + (other < token) > own;
  return place;
}

// By one warp, with a lane for a token or two. Each token's share of the blocks is at most its share of all
// keys, so there are never more parts than blocks.
__device__ __forceinline__ void divide_attention(const DecodeParams& params) {
  constexpr int kLaps = ceil_div(Config::tile_tokens, 32);
  u64 total = 0;
#pragma unroll
  for (int lap = 0; lap < kLaps; ++lap) {
    const int token = 32 * lap + lane_index();
    if (token < params.tokens) shared().cursors[token] = read_cursor(params, token);
    const u32 length = token < params.tokens ? length_of(token) : 0;
    total += __reduce_add_sync(~0U, length & 0xffff) + (u64{__reduce_add_sync(~0U, length >> 16)} << 16);
  }
  __syncwarp();
#pragma unroll 1
  for (int token = lane_index(); token < params.tokens; token += 32)
    shared().splits[place_of(params, token)].token = token;
  __syncwarp();

  u32 before = 0;  // Sums over the earlier tokens: of splits, and from bit 16 up of split tokens.
  u32 most = 1;
#pragma unroll
  for (int lap = 0; lap < kLaps; ++lap) {
    const int place = 32 * lap + lane_index();
    const bool exists = place < params.tokens;
    const u64 length = exists ? length_of(shared().splits[place].token) : 0;
    const u32 fair = length * gridDim.x / max(total * kPacks, u64{1});
    const u32 count = exists ? min(max(fair, 1U), kMostSplits) : 0;
    const u32 own = count | u32{count > 1} << 16;
    u32 sum = own;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const u32 earlier = __shfl_up_sync(~0U, sum, distance);
      sum += lane_index() >= distance ? earlier : 0;
    }
    if (place < Config::tile_tokens) {
      shared().splits[place].count = count;
      shared().splits[place].first_job = u16(before + sum - own) * kPacks;
    }
    before += __shfl_sync(~0U, sum, 31);
    most = max(most, __reduce_max_sync(~0U, count));
  }
  shared().jobs = u16(before) * kPacks;
  shared().split_token_count = before >> 16;
  shared().most_splits = most;
}

}  // namespace tilehound::streaming
