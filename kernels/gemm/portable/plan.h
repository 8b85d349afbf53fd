// What follows from the knobs of the portable family. The kernel and the host's cost model both include it.
#pragma once

#include "gemm/launch.h"

namespace tilehound::portable {

constexpr int kWarpSize = 32;
constexpr int kFragment = 16;     // The side of the square that one ldmatrix loads.
constexpr int kMaxWarpSide = 64;  // 64x64 accumulators take half of a thread's registers.
constexpr int kStripPadding = 8;  // Floats. The four rows that half a warp writes then share no bank.
constexpr int kFinishThreads = 128;
constexpr int kFinishElements = 4;  // For each thread.
constexpr int kFinishLoads = 4;     // That it has in flight.

// Threads that share those elements, and take the parts in turn. A small tile has too few to hide L2's
// latency.
template <class Knobs>
constexpr int finish_lanes(const Knobs& knobs) {
  return knobs.tile_m * knobs.tile_n > 64 * 64 ? 1 : ceil_div(knobs.max_parts, kFinishLoads);
}

// How one operand's tiles reach shared memory.
struct OperandPlan {
  bool k_major = true;
  int load_bytes = 0;
  int inner = 0;  // A tile is `outer` rows of `inner` elements that are contiguous in global memory.
  int outer = 0;
  int stages = 0;
  // Of a gated pair's B: its tile takes this many columns from each half in turn. 0 for any other operand.
  int run = 0;

  // cp.async cannot copy less than 4 bytes.
  constexpr bool through_registers() const { return load_bytes == 2; }
  // The neighbouring elements that one thread moves.
  constexpr int piece() const { return through_registers() ? 2 : load_bytes / 2; }
  constexpr int pieces_per_thread(int threads) const { return ceil_div(inner * outer / piece(), threads); }
  constexpr int stage_bytes() const { return inner * outer * 2; }
  constexpr int bytes() const { return stages * stage_bytes(); }
};

struct Plan {
  int threads = 0;
  int warp_m = 0;  // A warp's part of the tile.
  int warp_n = 0;
  OperandPlan a;
  OperandPlan b;

  constexpr bool warps_fit() const {
    return warp_m >= kFragment && warp_n >= kFragment && warp_m <= kMaxWarpSide && warp_n <= kMaxWarpSide;
  }

  // After the last k-block, each warp passes its accumulators through shared memory, a strip of kFragment
  // rows at a time.
  constexpr int strip_stride() const { return warp_n + kStripPadding; }
  constexpr int strip_floats() const { return kFragment * strip_stride(); }

  constexpr int shared_bytes() const {
    const int operands = a.bytes() + b.bytes();
    const int strips = threads / kWarpSize * strip_floats() * 4;
    return operands > strips ? operands : strips;
  }
};

template <class Knobs>
constexpr Plan make_plan(const Knobs& knobs, const GemmKind& kind) {
  const auto operand = [&](bool k_major, int side, int load_bytes) {
    OperandPlan plan{.k_major = k_major,
                     .load_bytes = load_bytes,
                     .inner = k_major ? knobs.tile_k : side,
                     .outer = k_major ? side : knobs.tile_k};
    // Registers hold a single k-block, so a longer ring would never fill.
    plan.stages = plan.through_registers() ? 2 : knobs.stages;
    return plan;
  };
  Plan plan{.threads = knobs.warps * kWarpSize,
            .warp_m = knobs.tile_m,
            .warp_n = knobs.tile_n,
            .a = operand(kind.a_k_major, knobs.tile_m, knobs.load_a),
            .b = operand(kind.b_k_major, knobs.tile_n, knobs.load_b)};
  // Whatever one thread loads must lie in one half.
  if (kind.gated()) plan.b.run = kind.b_k_major ? 1 : 8;
  // A square reads the least shared memory for its products. Failing that, long rows make better stores.
  for (int warps = 1; warps < knobs.warps; warps *= 2) {
    (plan.warp_m >= plan.warp_n ? plan.warp_m : plan.warp_n) /= 2;
  }
  return plan;
}

template <class Knobs>
constexpr GemmLaunch make_launch(const Knobs& knobs, const GemmKind& kind) {
  const Plan plan = make_plan(knobs, kind);
  const bool cuts = knobs.max_parts > 1;
  const int finishers = knobs.tile_m * knobs.tile_n / kFinishElements * finish_lanes(knobs);
  return {.kind = kind,
          .threads = plan.threads,
          .shared_bytes = plan.shared_bytes(),
          .tile_m = knobs.tile_m,
          .tile_n = knobs.tile_n,
          .tile_k = knobs.tile_k,
          .band = knobs.band,
          .dependent_launch = knobs.pdl,
          .max_parts = knobs.max_parts,
          .finish_threads = cuts ? kFinishThreads : 0,
          .finish_blocks = cuts ? finishers / kFinishThreads : 0,
          .a_alignment = knobs.load_a,
          .b_alignment = knobs.load_b,
          .d_alignment = knobs.store * size_of(kind.out),
          .n_multiple = kind.gated() ? 2 : knobs.store,
          .separate_halves = kind.gated()};
}

}  // namespace tilehound::portable
