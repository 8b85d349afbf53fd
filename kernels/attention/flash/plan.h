// What follows from the knobs: geometry, shared memory and registers. The kernel and the cost model share it.
#pragma once

#include "attention/schedule.h"

namespace tilehound::flash {

using attention::Job;

enum Store { kStoreDirect, kStoreStaged };
enum Evict { kEvictNothing, kEvictQueries, kEvictKeys };

constexpr int kWarpRows = 16;
constexpr int kGroupRows = 64;
constexpr int kGroupWarps = 4;
constexpr int kGroupThreads = 128;

// A tile lies in shared memory as slabs: all its rows' first 64 elements, then their next 64, and so on.
constexpr int kSlabElements = 64;
constexpr int kSlabRowBytes = 128;

// While the next job is queued, the slowest warp may still be storing the third before it.
constexpr int kQueuedJobs = 4;

// Pages take many small boxes, so two warps share them.
constexpr int kPageLoaders = 2;

// How a block's registers go to its warpgroups. They move only between whole ones, and a lone consumer needs
// none moved unless there is also a warpgroup to widen FP8.
struct Registers {
  int producer_threads;
  int producer;  // 0 if none are moved.
  int consumer;
};

constexpr Registers share_registers(int consumers, int key_warps, int pack,
                                    const AttentionFeatures& features) {
  if (key_warps > 1) return {32 * (1 + kPageLoaders), 0, consumers == 1 ? 255 : 168};
  if (features.fp8_cache) return {2 * kGroupThreads, consumers == 1 ? 128 : 48, consumers == 1 ? 240 : 208};
  if (consumers == 1) return {32 * (1 + (features.paged ? kPageLoaders : 1)), 0, 255};
  if (features.paged && consumers == 3) return {kGroupThreads, 56, 152};
  // Dividing by a pack that is no power of two takes the producers more.
  if (features.paged)
    return (pack & (pack - 1)) == 0 ? Registers{kGroupThreads, 40, 232} : Registers{kGroupThreads, 56, 224};
  return {kGroupThreads, consumers == 2 ? 24 : 32, consumers == 2 ? 240 : 160};
}

// The ring of an FP8 cache's tiles gets the shared memory that is left from `offset` on.
constexpr int fp8_stages_at(int offset, int stage_bytes) {
  constexpr int kEnd = 226 * 1024;  // Jobs and barriers follow.
  return attention::least(attention::greatest((kEnd - offset) / stage_bytes, 3), 16);
}

struct Plan {
  int width;  // The head size, padded to whole products.
  int slabs;
  int warp_tokens;  // Row r of a warp is its token r / pack and head r % pack. Any last rows are idle.
  int block_tokens;
  int warp_keys;
  int part_row_floats;  // In a part, a row of O is followed by its row max and row sum.

  int stage_bytes;
  int group_bytes;  // Of one warpgroup's Q, or O.
  int query_offset;
  int output_offset;
  int fp8_offset;
  int fp8_row_bytes;
  int fp8_slabs;
  int fp8_stage_bytes;
  int fp8_stages;
  int job_offset;
  int barrier_offset;
  int fp8_barrier_offset;

  int held_registers;  // Those of a consumer thread that hold matrices.
  Registers registers;

  AttentionLaunch launch;

  template <class Knobs>
  constexpr Plan(const Knobs& knobs, const AttentionKind& kind, const AttentionFeatures& features)
      : width(ceil_div(kind.head_size, 16) * 16),
        slabs(ceil_div(kind.head_size, kSlabElements)),
        warp_tokens(kWarpRows / knobs.pack),
        block_tokens(knobs.consumers * kGroupWarps / knobs.key_warps * warp_tokens),
        warp_keys(knobs.tile_keys / knobs.key_warps),
        part_row_floats(width + 8),
        stage_bytes(slabs * knobs.tile_keys * kSlabRowBytes),
        group_bytes(slabs * kGroupRows * kSlabRowBytes),
        query_offset(knobs.key_warps > 1 ? 0 : knobs.stages * stage_bytes),
        output_offset(query_offset + knobs.consumers * group_bytes),
        fp8_offset(output_offset + (knobs.store == kStoreStaged ? knobs.consumers * group_bytes : 0) +
                   (knobs.key_warps > 1 ? 4 * knobs.key_warps * kWarpRows * part_row_floats : 0)),
        fp8_row_bytes(fp8_box_bytes(kind.head_size)),
        fp8_slabs(ceil_div(kind.head_size, fp8_row_bytes)),
        fp8_stage_bytes(fp8_slabs * knobs.tile_keys * fp8_row_bytes),
        fp8_stages(features.fp8_cache ? fp8_stages_at(fp8_offset, fp8_stage_bytes) : 0),
        job_offset(fp8_offset + fp8_stages * fp8_stage_bytes),
        barrier_offset(job_offset + kQueuedJobs * static_cast<int>(sizeof(Job))),
        fp8_barrier_offset(barrier_offset + 16 * (knobs.stages + knobs.consumers + 1)),
        held_registers(width / 2 + warp_keys / 2 + warp_keys / 4 + knobs.lead +
                       (knobs.q_registers ? width / 4 : 0)),
        registers(share_registers(knobs.consumers, knobs.key_warps, knobs.pack, features)),
        launch{.kind = kind,
               .threads = knobs.consumers * kGroupThreads + registers.producer_threads,
               .shared_bytes = fp8_barrier_offset + 16 * fp8_stages,
               .cluster = knobs.cluster,
               .dependent_launch = knobs.pdl,
               .tile_tokens = knobs.cluster * block_tokens,
               .tile_heads = knobs.pack,
               .tile_keys = knobs.tile_keys,
               .query_box_tokens = warp_tokens,
               .key_box_tokens = knobs.tile_keys / knobs.cluster,
               .sorted_rounds = knobs.sorted,
               .max_parts = knobs.parts,
               .part_floats = knobs.cluster * block_tokens * knobs.pack * part_row_floats,
               // Finding a paged tile takes whole warps.
               .finish_threads = features.paged ? 32 * slabs : kind.head_size / 2,
               .finish_loops = 1,
               .features = features} {}
};

}  // namespace tilehound::flash
