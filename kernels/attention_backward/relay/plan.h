// What follows from the knobs: geometry and shared memory. The kernel and the cost model share it.
#pragma once

#include "attention_backward/schedule.h"

namespace tilehound::relay {

using attention_backward::Job;

constexpr int kGroups = 2;  // Consumer warpgroups.
constexpr int kGroupWarps = 4;
constexpr int kGroupRows = 64;
constexpr int kWarpRows = 16;
constexpr int kConsumerWarps = kGroups * kGroupWarps;

// A tile lies in shared memory as slabs: all its rows' first 64 elements, then their next 64, and so on.
constexpr int kSlabElements = 64;
constexpr int kSlabRowBytes = 128;

// dQ is computed and summed in pieces of 64 queries and one slab.
constexpr int kPieceFloats = kGroupRows * kSlabElements;
constexpr int kPieceBytes = 4 * kPieceFloats;

constexpr int kQueryStages = 2;

struct Plan {
  int width;  // The head size, padded to whole products.
  int slabs;
  bool wide;  // A warpgroup has registers for only one of dK and dV; see wide.cuh.
  int tile_keys;
  int tile_queries;
  int pieces;  // Of a step's dQ.
  int gradient_stages;
  int key_stages;

  int stage_bytes;  // Of a tile of Q or dO. Shared memory begins with their stages.
  int key_bytes;    // Of a tile of K or V.
  int ds_bytes;     // Of one step's dS. There is room for two.
  int key_offset;
  int value_offset;
  int ds_offset;
  int weight_offset;
  int piece_offset;
  int stats_offset;
  int job_offset;
  int barrier_offset;

  BackwardLaunch launch;

  template <class Knobs>
  constexpr Plan(const Knobs& knobs, const AttentionKind& kind, bool softcap)
      : width(ceil_div(kind.head_size, 16) * 16),
        slabs(ceil_div(kind.head_size, kSlabElements)),
        wide(slabs > 2),
        tile_keys(wide ? 64 : 128),
        tile_queries(slabs == 1 ? 128 : 64),
        pieces(slabs * tile_queries / kGroupRows),
        gradient_stages(slabs == 4 ? 1 : 2),
        key_stages(wide ? 1 : 2),
        stage_bytes(slabs * tile_queries * kSlabRowBytes),
        key_bytes(slabs * tile_keys * kSlabRowBytes),
        ds_bytes(2 * tile_keys * tile_queries),
        key_offset((kQueryStages + gradient_stages) * stage_bytes),
        value_offset(key_offset + key_stages * key_bytes),
        ds_offset(value_offset + key_bytes),
        weight_offset(ds_offset + 2 * ds_bytes),
        piece_offset(weight_offset + (wide ? 4 * tile_keys * tile_queries : 0)),
        stats_offset(piece_offset + kGroups * kPieceBytes),
        job_offset(stats_offset + (kQueryStages + gradient_stages) * 4 * tile_queries),
        barrier_offset(job_offset + 2 * static_cast<int>(sizeof(Job))),
        launch{.kind = kind,
               .softcap = softcap,
               .threads = 32 * (kConsumerWarps + kGroupWarps),
               .shared_bytes = barrier_offset + 256,
               .prepare_threads = 32 * tile_queries / kWarpRows,
               .tile_keys = tile_keys,
               .tile_queries = tile_queries,
               .query_tile_floats = pieces * kPieceFloats,
               .query_tile_counters = kGroups,
               .key_tile_floats = 2 * tile_keys * width,
               .key_tile_counters = kConsumerWarps,
               .spacing = knobs.spacing,
               .most_steps = knobs.most_steps} {}
};

}  // namespace tilehound::relay
