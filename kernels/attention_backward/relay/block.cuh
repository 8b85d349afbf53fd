// The constants of this config, and a thread's place in its block.
#pragma once

#include "attention_backward/relay/plan.h"
#include "common/block.cuh"
#include "ptx/bulk_store.cuh"
#include "ptx/convert.cuh"
#include "ptx/tma_5d.cuh"

namespace tilehound::relay {

#define TILEHOUND_INLINE __attribute__((always_inline))

using attention_backward::Sequence;
using common::shared_address;
using common::uniform;

constexpr Plan kPlan(Config{}, Config::kind, Config::softcap);
constexpr BackwardLaunch kLaunch = kPlan.launch;
constexpr Dtype kType = Config::kind.type;
constexpr int kHeadSize = Config::kind.head_size;
constexpr int kTileKeys = kPlan.tile_keys;
constexpr int kTileQueries = kPlan.tile_queries;
constexpr int kKeySlabBytes = kTileKeys * kSlabRowBytes;
constexpr int kQuerySlabBytes = kTileQueries * kSlabRowBytes;
constexpr int kStatsBytes = 4 * kTileQueries;
using Jobs = attention_backward::Scheduler<kTileKeys, kTileQueries>;

__device__ __forceinline__ float infinity() { return __uint_as_float(0x7f800000); }

__device__ __forceinline__ u32 lane_index() { return threadIdx.x % 32; }

// The same, but computed where it is used: the assembler would keep all that follows from it in registers.
__device__ __forceinline__ u32 fresh_lane_index() {
  u32 lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane;
}

// Keeps the compiler from computing ahead, or in other ways, what follows from a value.
template <class Word>
__device__ __forceinline__ Word opaque(Word value) {
  asm volatile("" : "+r"(value));
  return value;
}

// Where in a warp's 16 rows of a slab a lane loads or stores the first 16 columns as four 8x8 matrices. The
// next 16 are there with bit 5 flipped, and so on.
__device__ __forceinline__ u32 matrices_offset(u32 lane) {
  return lane % 16 * kSlabRowBytes + (lane / 16 ^ lane % 8) * 16;
}

// A query's place among its tile's statistics, so that one load gives a thread four of its columns.
constexpr int stats_place(int query) {
  return query / 16 * 16 + query % 8 / 2 * 4 + query / 8 % 2 * 2 + query % 2;
}

// A piece's first query within its tile, and its slab.
constexpr int piece_query(int piece) { return piece / kPlan.slabs * kGroupRows; }
constexpr int piece_slab(int piece) { return piece % kPlan.slabs; }

__device__ __forceinline__ i64 row_offset(const HeadStrides& strides, const AttentionParams& call,
                                          int sequence, int head, int token) {
  return (call.query_starts == nullptr ? sequence * strides.batch : 0) + head * strides.head +
         token * strides.token;
}

// TMA's coordinates of a token of a sequence that has `length` from `start` on; see AttentionMaps.
__device__ __forceinline__ ptx::Corner5d corner_of(const AttentionParams& call, int sequence, int start,
                                                   int length, int head, int token) {
  if (call.query_starts == nullptr) return {0, head, token, sequence, 0};
  return {0, head, kRaggedEnd - length + token, start + length, kRaggedEnd};
}

// One step of a job.
struct QueryTile {
  int tile;
  int head;
  u32 index;  // In scratch memory.

  __device__ QueryTile(const BackwardParams& params, const Job& job, int step)
      : tile(Jobs::query_tile(params.schedule, job, step)),
        head(Jobs::query_head(job, step)),
        index(job.first_index + head * params.schedule.head_tiles + tile) {}

  __device__ ptx::Corner5d corner(const BackwardParams& params, const Job& job) const {
    const Sequence& sequence = job.sequence;
    return corner_of(params.forward, sequence.index, sequence.query_start, sequence.queries, head,
                     tile * kTileQueries);
  }
};

}  // namespace tilehound::relay
