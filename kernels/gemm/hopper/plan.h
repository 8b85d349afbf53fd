// What follows from the Hopper family's knobs: geometry, shared memory, registers and the launch description.
// The kernel and the host's cost model both use it.
#pragma once

#include "gemm/launch.h"

namespace tilehound::hopper {

enum Store { kStoreDirect, kStoreStaged, kStoreDeferred };
enum NextKernel { kNextAfterExit, kNextAfterWait, kNextAtOnce, kNextAfterLoads };
enum Evict { kEvictA = 1, kEvictB = 2, kEvictD = 4 };
// How C is fetched: into registers before the main loop or after it, or through the stages.
enum CSource { kCNone, kCEarly, kCLate, kCStaged };

constexpr int kWarpgroupThreads = 128;
constexpr int kProducerWarps = 2;  // One for A and one for B: a warp alone cannot keep up with small tiles.
constexpr int kWgmmaRows = 64;
constexpr int kSlabK = 64;  // Elements in one 128-byte swizzle span. FP8 counts in pairs, as does tile_k.
constexpr int kEarlyFragments = 8;   // A thread may fetch all the terms of this many before its main loop.
constexpr int kFragmentBytes = 512;  // Four accumulators of each thread of a warp.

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
  int fragments = 0;   // Groups of four accumulators in a thread.
  int consumer_warps = 0;
  int tile_warps = 0;      // Those that work on one tile.
  int output_columns = 0;  // What is left of the columns once a gated pair is multiplied.
  // A tile passes through shared memory to D in chunks of 64 rows, each of which is one or more TMA boxes.
  // A swapped gated pair leaves half the rows, and one stmatrix then covers twice the columns.
  int chunk_rows = 0;
  int group_columns = 0;
  int chunk_columns = 0;
  int box_columns = 0;

  CSource c_source = kCNone;
  int c_chunks_in_stage = 1;  // Of each consumer.
  int c_steps = 0;
  int partial_sums = 0;                 // FP8's sets of them; 0 if its sums are not promoted.
  int column_scales = 0;                // B's block scales that a slab has; 0 without block scales.
  bool holds_scales = false;            // Swapped, A's block scales wait in registers while the products run.
  int producer_warps = kProducerWarps;  // Block scales have one of their own.

  // Registers of a consumer thread: what it needs by estimate, and what it can have.
  int registers = 0;
  int register_limit = 0;
  bool moves_registers = false;  // From the producer to the consumers, with setmaxnreg.
  int producer_registers = 0;    // What it then keeps.

  // Shared memory, in bytes: the stages, then the staging buffers or the reduction buffer, then block scales
  // and the barriers.
  int stage_bytes = 0;
  int chunk_bytes = 0;
  int reduction_slots = 0;  // Fragments that one block of a split tile adds up.
  bool reduction_reuses_stages = false;
  int output_offset = 0;
  int scale_offset = 0;
  int barrier_offset = 0;

  GemmLaunch launch;

  template <class Knobs>
  constexpr Plan(const Knobs& knobs, const GemmKind& kind)
      : a(knobs.tile_m, knobs.tile_k, kind.a_k_major, knobs.cluster_n),
        b(knobs.tile_n, knobs.tile_k, kind.b_k_major, knobs.cluster_m),
        rows(knobs.swap ? knobs.tile_n : knobs.tile_m),
        columns(knobs.swap ? knobs.tile_m : knobs.tile_n),
        row_blocks(rows / (kWgmmaRows * (knobs.turns ? 1 : knobs.consumers))),
        fragments(row_blocks * columns / 8),
        consumer_warps(4 * knobs.consumers),
        tile_warps(knobs.turns ? 4 : consumer_warps),
        output_columns(knobs.swap ? columns : kind.output_columns(columns)),
        chunk_rows(knobs.swap ? kind.output_columns(kWgmmaRows) : kWgmmaRows),
        group_columns(16 * kWgmmaRows / chunk_rows),
        chunk_columns(output_columns < 64 ? ceil_div(output_columns, group_columns) * group_columns : 64),
        box_columns(knobs.swap && columns < 64 ? columns
                    : output_columns % 16 == 0 ? widest_span(output_columns)
                                               : 8) {
    if (knobs.trim > 0) a.box.outer = knobs.trim;
    plan_fusion(knobs, kind);
    budget_registers(knobs, kind);
    lay_out_shared_memory(knobs);
    describe_launch(knobs, kind);
  }

 private:
  template <class Knobs>
  constexpr void plan_fusion(const Knobs& knobs, const GemmKind& kind) {
    if (kind.reads_c)
      c_source = knobs.store != kStoreDirect ? kCStaged : fragments <= kEarlyFragments ? kCEarly : kCLate;
    if (c_source == kCStaged) {
      const int fit = (a.bytes + b.bytes) / (tile_warps / 4 * 2 * chunk_rows * chunk_columns);
      c_chunks_in_stage = fit > 1 ? fit : 1;
      c_steps = ceil_div(row_blocks * ceil_div(output_columns, chunk_columns), c_chunks_in_stage);
    }
    if (is_fp8(kind.in) && !kind.fast_sums) {
      // Small ones are all made at once, and waited for together.
      const int in_stage = knobs.tile_k / kSlabK * row_blocks;
      partial_sums = in_stage * columns <= 64 ? in_stage : 1;
    }
    if (kind.scaling == Scaling::kBlock) {
      column_scales = 2 * ceil_div(knobs.tile_n, 64);
      holds_scales = knobs.swap && 4 * fragments + partial_sums * columns * 3 / 4 <= 168;
      ++producer_warps;
    }
  }

  // What the epilogue's terms take up, beside the accumulators.
  template <class Knobs>
  constexpr int term_registers(const Knobs& knobs, const GemmKind& kind) const {
    const int factors = int{kind.scaling == Scaling::kRow};
    const int of_row = factors + int{kind.formula.uses(Op::kRowScale)};
    const int of_column =
        (factors + int{kind.bias}) * (kind.gated() ? 2 : 1) + int{kind.formula.uses(Op::kColumnScale)};
    const int down = 2 * row_blocks * (knobs.swap ? of_column : of_row);
    const int across = ceil_div(output_columns, 32) * (knobs.swap ? of_row : of_column);
    const int of_c = c_source == kCEarly    ? 4 * fragments + 8
                     : c_source == kCLate   ? 56
                     : c_source == kCStaged ? (knobs.parts > 1 ? 16 : 8)
                                            : 0;
    const bool computes = down + across + of_c > 0 || !kind.formula.empty();
    // A deferred tile's registers are free by then, and a large one has enough of them.
    const int precise = size_of(kind.out) == 4 && !kind.formula.empty() ? 16 : 0;  // For erf and tanh.
    const int at_work = computes && (knobs.store != kStoreDeferred || fragments < 32) ? 24 + precise : 0;
    return down + across + of_c + at_work + (!kind.grouped ? 0 : knobs.store == kStoreStaged ? 24 : 8);
  }

  template <class Knobs>
  constexpr void budget_registers(const Knobs& knobs, const GemmKind& kind) {
    const int deferred = knobs.store == kStoreDeferred ? kind.output_columns(2 * fragments) : 0;
    registers = 4 * fragments + deferred + partial_sums * columns * (holds_scales ? 3 : 2) / 4 +
                column_scales + 32 + term_registers(knobs, kind);
    // Each quarter of an SM has 512 registers for a lane, and takes every fourth warp.
    const int even_share = 512 / ceil_div((consumer_warps + producer_warps) * knobs.blocks, 4) / 8 * 8;
    moves_registers = registers > even_share - 8 && knobs.consumers > 1 && knobs.blocks == 1;
    producer_registers = registers > 232 && term_registers(knobs, kind) == 0 ? 24 : 40;
    // The block keeps what it had at launch: an even share for each warpgroup.
    const int at_launch = 512 / (knobs.consumers + 1) / 8 * 8 * (knobs.consumers + 1);
    const int moved = (at_launch - producer_registers) / knobs.consumers / 8 * 8;
    register_limit = moves_registers ? moved : even_share < 255 ? even_share : 255;
  }

  template <class Knobs>
  constexpr void lay_out_shared_memory(const Knobs& knobs) {
    stage_bytes = a.bytes + b.bytes;
    chunk_bytes = 2 * chunk_rows * chunk_columns;
    reduction_slots = ceil_div(fragments * consumer_warps, knobs.split_k);
    const int all_stages = knobs.stages * stage_bytes;
    const int reduction = knobs.split_k > 1 ? knobs.split_k * reduction_slots * kFragmentBytes : 0;
    const int staging = knobs.store == kStoreDirect ? 0 : 2 * knobs.consumers * chunk_bytes;
    // A small reduction buffer gets room of its own, which spares its blocks a cluster barrier after the main
    // loop.
    reduction_reuses_stages = reduction > 34 * 1024 && reduction <= all_stages;
    output_offset = reduction_reuses_stages ? 0 : all_stages;
    scale_offset = reduction_reuses_stages ? all_stages : all_stages + reduction + staging;
    const int scales = column_scales > 0 ? knobs.tile_k / kSlabK * (knobs.tile_m + column_scales) : 0;
    barrier_offset = scale_offset + 4 * knobs.stages * scales;
    launch.shared_bytes = barrier_offset + 8 * (2 * knobs.stages + 1);
  }

  template <class Knobs>
  constexpr void describe_launch(const Knobs& knobs, const GemmKind& kind) {
    launch.kind = kind;
    launch.threads = 32 * consumer_warps + (moves_registers ? kWarpgroupThreads : 32 * producer_warps);
    launch.tile_m = knobs.tile_m;
    launch.tile_n = knobs.tile_n;
    launch.tile_k = is_fp8(kind.in) ? 2 * knobs.tile_k : knobs.tile_k;
    launch.cluster_m = knobs.cluster_m;
    launch.cluster_n = knobs.cluster_n;
    launch.cluster_k = knobs.split_k;
    launch.band = knobs.band;
    // A reduction buffer is filled only once.
    launch.blocks_per_sm = knobs.persistent && knobs.split_k == 1 ? knobs.blocks : 0;
    // A kernel that lets the next one start at once must not itself start early: the next may be a
    // stranger's, and read what the kernel two back wrote before its own wait.
    launch.dependent_launch = knobs.pdl == kNextAfterWait || knobs.pdl == kNextAfterLoads;
    launch.separate_halves = kind.gated() && !is_fp8(kind.in);
    launch.takes_siblings = kind.allows_siblings();
    launch.max_parts = knobs.parts;
    launch.finish_threads = knobs.parts > 1 ? 32 * tile_warps : 0;
    launch.finish_blocks = knobs.parts > 1 ? fragments : 0;
    launch.a_box = a.box;
    launch.b_box = b.box;
    launch.a_alignment = 16;
    launch.b_alignment = 16;
    launch.min_k = 1;
    if (knobs.store == kStoreDirect) {
      launch.n_multiple = knobs.swap ? 1 : 2;
    } else {
      launch.n_multiple = 8;
      launch.d_box = knobs.swap ? Box{chunk_rows, box_columns} : Box{box_columns, chunk_rows};
    }
    launch.d_alignment = launch.n_multiple * size_of(kind.out);
    if (kind.gated()) launch.n_multiple = 16;
    if (c_source == kCStaged) {
      launch.c_box = launch.d_box;
      launch.c_alignment = 16;
    }
  }
};

}  // namespace tilehound::hopper
