// The constants of this config, and a thread's place in its block.
#pragma once

#include "attention/flash/plan.h"
#include "attention/flash/warp.cuh"
#include "common/block.cuh"
#include "ptx/tma_5d.cuh"

namespace tilehound::flash {

using common::shared_address;
using common::uniform;

constexpr Plan kPlan(Config{}, Config::kind, Config::features);
constexpr AttentionLaunch kLaunch = kPlan.launch;
constexpr AttentionFeatures kFeatures = Config::features;
using Jobs = attention::Scheduler<kLaunch.tile_tokens, Config::pack, Config::tile_keys, kFeatures.key_ranges>;
using PagedJobs = attention::PagedScheduler<kLaunch.tile_tokens, Config::pack, Config::tile_keys, Warp>;

constexpr Dtype kType = Config::kind.type;
constexpr int kHeadSize = Config::kind.head_size;
constexpr int kConsumerWarps = Config::consumers * kGroupWarps;
constexpr bool kFewRows = Config::key_warps > 1;  // See few_rows.cuh.
constexpr int kWarpKeys = kPlan.warp_keys;
constexpr Dtype kProductType = kFewRows ? Dtype::kF16 : kType;
constexpr int kKeySlabBytes = Config::tile_keys * kSlabRowBytes;
constexpr int kQuerySlabBytes = kGroupRows * kSlabRowBytes;

constexpr ptx::Eviction eviction_of(Evict tensors) {
  return Config::evict == tensors ? ptx::Eviction::kFirst : ptx::Eviction::kNormal;
}

// A thread has two rows of each matrix. Element i is in the row_of(i)-th, at column_of(i) + 2 * (lane % 4).
using Scores = float[kWarpKeys / 2];
using Output = float[kPlan.width / 2];
constexpr int row_of(int element) { return element / 2 % 2; }
constexpr int column_of(int element) { return element / 4 * 8 + element % 2; }

__device__ __forceinline__ u32 block_rank() { return blockIdx.x % Config::cluster; }
__device__ __forceinline__ u32 cluster_index() { return blockIdx.x / Config::cluster; }

// A warp's first token, counted from the tile's.
__device__ __forceinline__ int warp_token(u32 warp) {
  return kFewRows ? 0 : block_rank() * kPlan.block_tokens + warp * kPlan.warp_tokens;
}

// Which of its warp's rows is this thread's first or second.
__device__ __forceinline__ u32 own_row(int row) { return lane_index() / 4 + 8 * row; }

// If the packed heads do not divide a warp's rows, the last are idle, and hold whatever shared memory held.
__device__ __forceinline__ bool is_idle(int row) {
  return kWarpRows % Config::pack != 0 && own_row(row) >= kPlan.warp_tokens * Config::pack;
}

// Where a warp's rows of Q or O begin in their first slab.
__device__ __forceinline__ u32 warp_rows_address(int offset, u32 warp) {
  return shared_address(offset + warp / kGroupWarps * kPlan.group_bytes +
                        warp % kGroupWarps * kWarpRows * kSlabRowBytes);
}

// What a lane adds to that, to load or store the 16 columns from 16 * `group` on as four 8x8 matrices.
__device__ __forceinline__ u32 matrices_offset(int group) {
  const u32 lane = lane_index();
  const u32 first = lane % 16 * kSlabRowBytes + (lane / 16 ^ lane % 8) * 16;
  return group / 4 * kQuerySlabBytes + (first ^ group % 4 * 32);
}

// Where a key's element lies in a tile of an FP8 cache. It has slabs too, and 8 keys on, the swizzle repeats.
__device__ __forceinline__ u32 fp8_place(u32 key, u32 column) {
  constexpr u32 kRow = kPlan.fp8_row_bytes;
  return (column / kRow * Config::tile_keys + key) * kRow + (column % kRow ^ key * kRow / 8 % kRow / 16 * 16);
}

// TMA's coordinates of a token of a sequence; see AttentionMaps.
using Corner = ptx::Corner5d;

__device__ __forceinline__ Corner corner_of(const AttentionParams& params, int sequence, int start,
                                            int length, int head, int token) {
  if (params.query_starts == nullptr) return {0, head, token, sequence, 0};
  return {0, head, kRaggedEnd - length + token, start + length, kRaggedEnd};
}

__device__ __forceinline__ Corner query_corner(const AttentionParams& params, const Job& job, int token) {
  return corner_of(params, job.sequence, job.query_start, job.queries, job.head, token);
}

// Keys that no query sees lie outside the map, and read as zeros: a NaN in V would survive a weight of 0.
__device__ __forceinline__ Corner key_corner(const AttentionParams& params, const Job& job, int token) {
  const int head = params.schedule.group.quotient(job.head);
  const int seen = max(min(job.keys, job.queries + job.shift + params.mask.after), 0);
  if constexpr (kFeatures.key_ranges) return {0, head, token, job.sequence, seen};
  return corner_of(params, job.sequence, job.key_start, seen, head, token);
}

// From (element, head, token, batch, end) to a map that goes by offsets. Tokens from `end` on read as zeros,
// and so do those before `end` - kRaggedEnd.
__device__ __forceinline__ Corner by_offset(Corner corner, const HeadStrides& strides) {
  const u64 elements = u64{u32(corner.w)} * strides.batch - u64(i64{kRaggedEnd - corner.v}) * strides.token;
  const u64 offset = elements * size_of(cache_type(Config::kind, kFeatures)) / 16;
  return {0, corner.y, kRaggedEnd - corner.v + corner.z, int(offset % (1 << kOffsetBits)),
          int(offset >> kOffsetBits)};
}

__device__ __forceinline__ Corner in_slab(Corner corner, int slab, int elements = kSlabElements) {
  corner.x = slab * elements;
  return corner;
}

}  // namespace tilehound::flash
