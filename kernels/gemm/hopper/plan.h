// What follows from the Hopper family's knobs: geometry, shared memory, registers and the launch description.
// The kernel and the host's cost model both use it.
#pragma once

#include "gemm/launch.h"

namespace tilehound::hopper {

enum Store { kStoreDirect, kStoreStaged, kStoreDeferred };
enum NextKernel { kNextAfterExit, kNextAfterWait, kNextAtOnce, kNextAfterLoads };
enum Evict { kEvictA = 1, kEvictB = 2, kEvictD = 4 };

constexpr int kWarpgroupThreads = 128;
constexpr int kProducerWarps = 2;  // One for A and one for B: a warp alone cannot keep up with small tiles.
constexpr int kWgmmaRows = 64;
constexpr int kSlabK = 64;       // Elements in one 128-byte swizzle span.
constexpr int kQuadBytes = 512;  // Four accumulators of each thread of a warp.

// The widest swizzle span, in elements, into which `extent` divides.
constexpr int widest_span(int extent) { return extent % 64 == 0 ? 64 : extent % 32 == 0 ? 32 : 16; }

// One operand's tile in a stage. K-major, it is slabs of `extent` rows of kSlabK. Otherwise it is strips of
// tile_k rows of box.inner. Each of the blocks that share it loads box.outer rows of every slab or strip.
struct OperandPlan {
  int extent = 0;  // Along M or N.
  bool k_major = true;
  int sharers = 1;
  Box box;
  int bytes = 0;

  constexpr OperandPlan(int extent, int tile_k, bool k_major, int sharers)
      : extent(extent),
        k_major(k_major),
        sharers(sharers),
        box(k_major ? Box{kSlabK, extent / sharers} : Box{widest_span(extent), tile_k / sharers}),
        bytes(2 * extent * tile_k) {}
};

struct Plan {
  OperandPlan a;
  OperandPlan b;

  // The tile as wgmma sees it: D's, or with swapped operands its transpose. Consumers divide its rows,
  // unless they take turns.
  int rows = 0;
  int columns = 0;
  int row_blocks = 0;  // wgmmas that one consumer issues for each 16 of K.
  int quads = 0;       // Groups of four accumulators in a thread.
  int consumer_warps = 0;
  int tile_warps = 0;  // Those that work on one tile.
  // A tile passes through shared memory to D in chunks of 64 rows, each of which is one or more TMA boxes.
  int chunk_columns = 0;
  int box_columns = 0;

  // Registers of a consumer thread: what it needs by estimate, and what it can have.
  int registers = 0;
  int register_limit = 0;
  bool moves_registers = false;  // From the producer to the consumers, with setmaxnreg.
  int producer_registers = 0;    // What it then keeps.

  // Shared memory, in bytes: the stages, then the staging buffers or the inbox, then the barriers.
  int stage_bytes = 0;
  int chunk_bytes = 0;
  int inbox_slots = 0;  // Quads that one block of a split tile adds up.
  bool inbox_reuses_stages = false;
  int output_offset = 0;
  int barrier_offset = 0;

  GemmLaunch launch;

  template <class Knobs>
  constexpr Plan(const Knobs& knobs, const GemmKind& kind)
      : a(knobs.tile_m, knobs.tile_k, kind.a_k_major, knobs.cluster_n),
        b(knobs.tile_n, knobs.tile_k, kind.b_k_major, knobs.cluster_m),
        rows(knobs.swap ? knobs.tile_n : knobs.tile_m),
        columns(knobs.swap ? knobs.tile_m : knobs.tile_n),
        row_blocks(rows / (kWgmmaRows * (knobs.turns ? 1 : knobs.consumers))),
        quads(row_blocks * columns / 8),
        consumer_warps(4 * knobs.consumers),
        tile_warps(knobs.turns ? 4 : consumer_warps),
        chunk_columns(columns < 64 ? ceil_div(columns, 16) * 16 : 64),
        box_columns(knobs.swap && columns < 64 ? columns
                    : columns % 16 == 0        ? widest_span(columns)
                                               : 8) {
    budget_registers(knobs, kind);
    lay_out_shared_memory(knobs);
    describe_launch(knobs, kind);
  }

 private:
  template <class Knobs>
  constexpr void budget_registers(const Knobs& knobs, const GemmKind& kind) {
    const int for_loads = kind.reads_c ? (knobs.store == kStoreDirect ? 56 : 88) : kind.bias ? 24 : 0;
    registers = (knobs.store == kStoreDeferred ? 6 : 4) * quads + 32 + for_loads;
    // Each quarter of an SM has 512 registers for a lane, and takes every fourth warp.
    const int even_share = 512 / ceil_div((consumer_warps + kProducerWarps) * knobs.blocks, 4) / 8 * 8;
    moves_registers = registers > even_share - 8 && knobs.consumers > 1 && knobs.blocks == 1;
    producer_registers = registers > 232 && for_loads == 0 ? 24 : 40;
    // The block keeps what it had at launch: an even share for each warpgroup.
    const int at_launch = 512 / (knobs.consumers + 1) / 8 * 8 * (knobs.consumers + 1);
    const int moved = (at_launch - producer_registers) / knobs.consumers / 8 * 8;
    register_limit = moves_registers ? moved : even_share < 255 ? even_share : 255;
  }

  template <class Knobs>
  constexpr void lay_out_shared_memory(const Knobs& knobs) {
    stage_bytes = a.bytes + b.bytes;
    chunk_bytes = 2 * kWgmmaRows * chunk_columns;
    inbox_slots = ceil_div(quads * consumer_warps, knobs.split_k);
    const int all_stages = knobs.stages * stage_bytes;
    const int inbox = knobs.split_k > 1 ? knobs.split_k * inbox_slots * kQuadBytes : 0;
    const int staging = knobs.store == kStoreDirect ? 0 : 2 * knobs.consumers * chunk_bytes;
    // A small inbox gets room of its own, which spares its blocks a cluster barrier after the main loop.
    inbox_reuses_stages = inbox > 34 * 1024 && inbox <= all_stages;
    output_offset = inbox_reuses_stages ? 0 : all_stages;
    barrier_offset = inbox_reuses_stages ? all_stages : all_stages + inbox + staging;
    launch.shared_bytes = barrier_offset + 8 * (2 * knobs.stages + 1);
  }

  template <class Knobs>
  constexpr void describe_launch(const Knobs& knobs, const GemmKind& kind) {
    launch.kind = kind;
    launch.threads = 32 * consumer_warps + (moves_registers ? kWarpgroupThreads : 32 * kProducerWarps);
    launch.tile_m = knobs.tile_m;
    launch.tile_n = knobs.tile_n;
    launch.tile_k = knobs.tile_k;
    launch.cluster_m = knobs.cluster_m;
    launch.cluster_n = knobs.cluster_n;
    launch.cluster_k = knobs.split_k;
    launch.band = knobs.band;
    launch.blocks_per_sm = knobs.split_k > 1 ? 0 : knobs.blocks;  // An inbox is filled only once.
    launch.dependent_launch = knobs.pdl != kNextAfterExit;
    launch.max_parts = knobs.parts;
    launch.finish_threads = knobs.parts > 1 ? 32 * tile_warps : 0;
    launch.finish_blocks = knobs.parts > 1 ? quads : 0;
    launch.a_box = a.box;
    launch.b_box = b.box;
    launch.a_alignment = 16;
    launch.b_alignment = 16;
    launch.min_k = 1;
    if (knobs.store == kStoreDirect) {
      launch.n_multiple = knobs.swap ? 1 : 2;
    } else {
      launch.n_multiple = 8;
      launch.d_box = knobs.swap ? Box{kWgmmaRows, box_columns} : Box{box_columns, kWgmmaRows};
    }
    launch.d_alignment = launch.n_multiple * size_of(kind.out);
  }
};

}  // namespace tilehound::hopper
