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

struct Plan {
  int width;  // The head size, padded to whole products.
  int slabs;
  int warp_tokens;  // Row r of a warp is its token r / pack and head r % pack. Any last rows are idle.
  int block_tokens;

  int stage_bytes;
  int group_bytes;  // Of one warpgroup's Q, or O.
  int query_offset;
  int output_offset;
  int job_offset;
  int barrier_offset;

  int held_registers;  // Those of a consumer thread that hold matrices.
  int consumer_registers;
  int producer_registers;

  int part_row_floats;  // In scratch, a row of O is followed by its row max and row sum.
  AttentionLaunch launch;

  template <class Knobs>
  constexpr Plan(const Knobs& knobs, const AttentionKind& kind, const AttentionFeatures& features)
      : width(ceil_div(kind.head_size, 16) * 16),
        slabs(ceil_div(kind.head_size, kSlabElements)),
        warp_tokens(kWarpRows / knobs.pack),
        block_tokens(knobs.consumers * kGroupWarps * warp_tokens),
        stage_bytes(slabs * knobs.tile_keys * kSlabRowBytes),
        group_bytes(slabs * kGroupRows * kSlabRowBytes),
        query_offset(knobs.stages * stage_bytes),
        output_offset(query_offset + knobs.consumers * group_bytes),
        job_offset(output_offset + (knobs.store == kStoreStaged ? knobs.consumers * group_bytes : 0)),
        barrier_offset(job_offset + kQueuedJobs * static_cast<int>(sizeof(Job))),
        held_registers(width / 2 + knobs.tile_keys / 2 + knobs.tile_keys / 4 + knobs.lead +
                       (knobs.q_registers ? width / 4 : 0)),
        consumer_registers(knobs.consumers == 1   ? 255
                           : knobs.consumers == 2 ? 240
                                                  : 160),
        producer_registers(knobs.consumers == 2 ? 24 : 32),
        part_row_floats(width + 8),
        launch{.kind = kind,
               // Registers move only between whole warpgroups, and a lone consumer needs none moved.
               .threads = knobs.consumers * kGroupThreads + (knobs.consumers == 1 ? 64 : kGroupThreads),
               .shared_bytes = barrier_offset + 16 * (knobs.stages + knobs.consumers + 1),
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
               .finish_threads = kind.head_size / 2,
               .finish_loops = 1,
               .features = features} {}
};

}  // namespace tilehound::flash
