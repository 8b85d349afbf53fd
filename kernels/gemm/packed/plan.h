// What follows from the packed family's knobs: geometry, shared memory, registers and the launch description.
// The kernel and the host's cost model both use it.
#pragma once

#include "gemm/launch.h"

namespace tilehound::packed {

constexpr int kProducerWarps = 4;    // A warp alone cannot start small copies fast enough.
constexpr int kFragmentBytes = 512;  // Four accumulators of each thread of a warp.

struct Plan {
  Layout layout;

  // A slot is a strip's place in a block's tile. A gated pair's two halves take slots in turn.
  int halves = 1;
  int slots = 0;
  int slice_warps = 0;  // Those that divide the slots among them.
  int consumer_warps = 0;
  int token_groups = 0;  // Of 8.

  // A stage is A, as a swizzled slab for each chunk, and then each slot's tiles.
  int stage_tiles = 0;
  int slab_bytes = 0;
  int a_bytes = 0;
  int slot_bytes = 0;
  int stage_bytes = 0;

  // A unit is a fragment of a whole warp's sums, or a gated pair's two. Where K is shared, the blocks of a
  // cluster own the units in turn, and each gets all parts of its own.
  int parts = 1;
  int units = 0;
  int own_units = 0;  // At most.
  int reduction_offset = 0;
  int barrier_offset = 0;

  // Registers of a consumer thread: what it needs by estimate, and what it can have.
  int registers = 0;
  int register_limit = 0;
  bool moves_registers = false;  // From the producers to the consumers, with setmaxnreg.
  int producer_registers = 0;

  GemmLaunch launch;

  template <class Knobs>
  constexpr Plan(const Knobs& knobs, const GemmKind& kind)
      : layout(kind.format),
        halves(kind.gated() ? 2 : 1),
        slots(knobs.tile_n / kStripRows),
        slice_warps(slots / knobs.strips),
        consumer_warps(slice_warps * knobs.slices),
        token_groups(knobs.tile_m / 8),
        stage_tiles(knobs.tile_k / layout.depth),
        slab_bytes(knobs.tile_m * kChunkBytes),
        a_bytes(slab_bytes * stage_tiles * layout.chunks),
        slot_bytes(stage_tiles * layout.bytes),
        parts(knobs.slices * knobs.split_k),
        units(slots / halves * token_groups),
        own_units(ceil_div(units, knobs.split_k)) {
    stage_bytes = ceil_div(a_bytes + slots * slot_bytes, 1024) * 1024;
    reduction_offset = knobs.stages * stage_bytes;
    barrier_offset = reduction_offset + (parts > 1 ? parts * own_units * halves * kFragmentBytes : 0);
    // The reduction has a barrier too, and a word follows that nobody reads.
    launch.shared_bytes = barrier_offset + 16 * knobs.stages + 16;
    budget_registers(knobs, kind);
    describe_launch(knobs, kind);
  }

 private:
  template <class Knobs>
  constexpr void budget_registers(const Knobs& knobs, const GemmKind& kind) {
    const int sums = 4 * token_groups * knobs.strips;
    const int chunk = kind.format == Format::kLossless ? 20 : 10;
    const int operands = !knobs.wgmma             ? 8 * token_groups + chunk + 8
                         : is_sparse(kind.format) ? 18
                                                  : (knobs.strips * layout.chunks > 1 ? 32 : 16) + chunk;
    const int of_column =
        int{kind.bias} + int{layout.row_scales || is_fp8(kind.in)} + int{kind.formula.uses(Op::kColumnScale)};
    const int terms = 2 * of_column * (parts > 1 ? halves : knobs.strips) + (kind.reads_c ? 4 : 0);
    const int partial_sums = is_fp8(kind.in) && !kind.fast_sums ? 4 * token_groups : 0;
    registers = sums + partial_sums + operands + terms + knobs.strips + (kind.grouped ? 30 : 24);
    if (knobs.wgmma && knobs.blocks > 1) registers += 12;  // With none to spare, wgmma would be serialised.

    // Each quarter of an SM has 512 registers for a lane, and takes every fourth warp.
    const int even_share = 512 / ceil_div((consumer_warps + kProducerWarps) * knobs.blocks, 4) / 8 * 8;
    const int consumers = consumer_warps / 4;
    moves_registers = knobs.wgmma && registers > even_share - 24 && consumers > 1 && knobs.blocks == 1;
    producer_registers = consumers == 2 && registers <= 232 ? 40 : consumers == 2 && !kind.grouped ? 24 : 32;
    register_limit = moves_registers ? (even_share * (consumers + 1) - producer_registers) / consumers / 8 * 8
                     : even_share < 255 ? even_share
                                        : 255;
  }

  template <class Knobs>
  constexpr void describe_launch(const Knobs& knobs, const GemmKind& kind) {
    launch.kind = kind;
    launch.threads = 32 * (kProducerWarps + consumer_warps);
    launch.tile_m = knobs.tile_m;
    launch.tile_n = knobs.tile_n;
    launch.tile_k = knobs.tile_k;
    launch.cluster_k = knobs.split_k;
    launch.band = knobs.band;
    // A cluster's reduction buffer is filled only once.
    launch.blocks_per_sm = knobs.split_k == 1 ? knobs.blocks : 0;
    launch.dependent_launch = knobs.pdl;
    launch.a_box = {kChunkBytes / 2, knobs.tile_m};
    launch.a_alignment = 16;
    launch.b_alignment = 16;
    launch.d_alignment = (knobs.pairs ? 2 : 1) * size_of(kind.out);
    launch.n_multiple = kind.gated() ? 2 * kStripRows : knobs.pairs ? 2 : 1;
    launch.min_k = 1;
    launch.separate_halves = kind.gated() && !is_fp8(kind.in);
    launch.sums_in_own_order = knobs.slices > 1 || !knobs.wgmma;
  }
};

}  // namespace tilehound::packed
