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

__device__ __forceinline__ int first_part_of(int token, int head) {
  const TokenSplits& splits = shared().splits[token];
  return splits.first_part + head / kPlan.pack * splits.count;
}

__device__ __forceinline__ AttentionJob attention_job(u32 index, const DecodeLayer& layer) {
  int token = 0;
#pragma unroll
  for (int step = Config::tile_tokens / 2; step > 0; step /= 2)
    token += shared().splits[token + step].first_job <= index ? step : 0;
  const TokenSplits splits = shared().splits[token];
  const u32 own = index - splits.first_job;
  const u32 split = own % splits.count;

  constexpr int kAlignment = kPaged ? kProducerKeys : 1;
  const DecodeCursor& cursor = shared().cursors[token];
  const int end = max(cursor.slot, 0);
  const int reach = layer.window > 0 ? static_cast<int>(layer.window) - 1 : end;
  const int seen = max(cursor.first_key, end - reach);
  const int first = seen == end ? end : seen / kAlignment * kAlignment;
  const u32 share = ceil_div<u32>(end - first, splits.count * kAlignment) * kAlignment;
  const int first_key = first + static_cast<int>(split * share);
  return {.token = token,
          .head = static_cast<int>(own / splits.count * kPlan.pack),
          .first_key = first_key,
          .end_key = min(first_key + static_cast<int>(share), end),
          .hidden_keys = kPaged && split == 0 ? seen - first : 0,
          .part = splits.count > 1 ? static_cast<int>(splits.first_part + own) : -1,
          .has_new_key = split + 1 == splits.count};
}

// Whatever the cursors hold, the keys that they name lie in the cache. A slot outside it becomes -1.
__device__ __forceinline__ DecodeCursor read_cursor(const DecodeParams& params, int token) {
  DecodeCursor cursor = token < params.tokens ? params.cursors[token] : DecodeCursor{};
  if (cursor.slot < 0 || cursor.slot >= params.capacity) cursor.slot = -1;
  cursor.first_key = max(min(cursor.first_key, cursor.slot), 0);
  return cursor;
}

// By one warp, with a lane for a token or two. Each token's share of the blocks is at most its share of all
// keys, so there are never more parts than blocks.
__device__ __forceinline__ void divide_attention(const DecodeParams& params) {
  constexpr int kLaps = ceil_div(Config::tile_tokens, 32);
  u32 lengths[kLaps];
  u64 total = 0;
#pragma unroll
  for (int lap = 0; lap < kLaps; ++lap) {
    const int token = 32 * lap + lane_index();
    const DecodeCursor cursor = read_cursor(params, token);
    if (token < Config::tile_tokens) shared().cursors[token] = cursor;
    lengths[lap] = max(cursor.slot - cursor.first_key, 0);
    total += __reduce_add_sync(~0U, lengths[lap] & 0xffff) +
             (u64{__reduce_add_sync(~0U, lengths[lap] >> 16)} << 16);
  }
  u32 before = 0;  // Sums over the earlier tokens: of splits, from bit 10 up of parts, and from bit 20 up of
                   // split tokens.
  u32 most = 1;
#pragma unroll
  for (int lap = 0; lap < kLaps; ++lap) {
    const int token = 32 * lap + lane_index();
    const u32 fair = u64{lengths[lap]} * gridDim.x / max(total * kPacks, u64{1});
    const u32 count = token < params.tokens ? min(max(fair, 1U), kMostSplits) : 0;
    const u32 own = count > 1 ? count | count << 10 | 1 << 20 : count;
    u32 sum = own;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const u32 earlier = __shfl_up_sync(~0U, sum, distance);
      sum += lane_index() >= distance ? earlier : 0;
    }
    const u32 start = before + sum - own;
    if (token < Config::tile_tokens)
      shared().splits[token] = {u16(count), u16(start % 1024 * kPacks), u16(start / 1024 % 1024 * kPacks)};
    if (count > 1) shared().split_tokens[start >> 20] = token;
    before += __shfl_sync(~0U, sum, 31);
    most = max(most, __reduce_max_sync(~0U, count));
  }
  shared().jobs = before % 1024 * kPacks;
  shared().split_token_count = before >> 20;
  shared().most_splits = most;
}

}  // namespace tilehound::streaming
