// What follows from the knobs of the SIMT family. The kernel and the host's cost model both include it.
#pragma once

#include "gemm/launch.h"

namespace tilehound::simt {

constexpr int kWarpSize = 32;
constexpr int kVector = 4;        // Floats in the widest load.
constexpr int kSectorFloats = 8;  // Memory moves 32 bytes at a time.
constexpr int kMaxThreads = 256;

enum Async { kAsyncNone, kAsyncUntransposed, kAsyncBoth };

constexpr int smaller(int a, int b) { return a < b ? a : b; }
constexpr int larger(int a, int b) { return a > b ? a : b; }

// How one operand's tiles reach shared memory. There a tile is always `depth` rows of `side` floats, where
// the side is along M for A and along N for B. So a K-major operand is transposed on its way.
struct OperandPlan {
  bool k_major = true;
  bool async = false;
  int piece = 1;  // The neighbouring elements that one thread moves.
  int side = 0;
  int depth = 0;
  int stride = 0;
  int stages = 0;
  int threads = 0;

  // In global memory, a tile is outer() rows of inner() contiguous elements.
  constexpr int inner() const { return k_major ? depth : side; }
  constexpr int outer() const { return k_major ? side : depth; }

  // In one pass the threads cover rows_in_pass() rows of pieces_in_row() pieces. A transposing pass is one
  // sector wide, if the tile is high enough: with the padding, a warp's stores then share no bank.
  constexpr int pieces_in_row() const {
    return smaller(inner() / piece, k_major ? larger(kSectorFloats / piece, threads / side) : threads);
  }
  constexpr int rows_in_pass() const { return threads / pieces_in_row(); }
  constexpr int passes_across() const { return inner() / piece / pieces_in_row(); }
  constexpr int passes_down() const { return ceil_div(outer(), rows_in_pass()); }
  constexpr int passes() const { return passes_across() * passes_down(); }

  constexpr int stage_floats() const { return depth * stride; }
  constexpr int floats() const { return stages * stage_floats(); }
};

struct Plan {
  bool tensor_cores = false;
  int threads = 0;
  int warp_m = 0;  // A warp's part of the tile.
  int warp_n = 0;
  OperandPlan a;
  OperandPlan b;

  // The second kernel: each of `finish_groups` groups of `finish_lanes` threads adds up a share of the parts.
  int finish_groups = 0;
  int finish_lanes = 0;
};

template <class Knobs>
constexpr Plan make_plan(const Knobs& knobs, const GemmKind& kind) {
  const int threads = larger(1, knobs.tile_m * knobs.tile_n / (knobs.thread_m * knobs.thread_n));
  const auto operand = [&](bool k_major, int side, int piece) {
    const bool async = knobs.async == kAsyncBoth || (knobs.async == kAsyncUntransposed && !k_major);
    return OperandPlan{.k_major = k_major,
                       .async = async,
                       .piece = async && k_major ? 1 : piece,  // cp.async cannot scatter.
                       .side = side,
                       .depth = knobs.tile_k,
                       .stride = side + knobs.pad,
                       // Registers hold a single k-block, so a longer ring would never fill.
                       .stages = async ? knobs.stages : smaller(knobs.stages, 2),
                       .threads = threads};
  };
  const bool tensor_cores = kind.in == Dtype::kTf32;
  const int lanes_m = tensor_cores ? 8 : 4;
  const int groups = smaller(ceil_div(knobs.max_parts, 8), 8);
  return {.tensor_cores = tensor_cores,
          .threads = threads,
          .warp_m = knobs.thread_m * lanes_m,
          .warp_n = knobs.thread_n * (kWarpSize / lanes_m),
          .a = operand(kind.a_k_major, knobs.tile_m, knobs.load_a),
          .b = operand(kind.b_k_major, knobs.tile_n, knobs.load_b),
          .finish_groups = groups,
          .finish_lanes = smaller(kMaxThreads / groups, knobs.tile_m * knobs.tile_n / kVector)};
}

// Why the knobs do not go together; null if they do.
template <class Knobs>
constexpr const char* contradiction(const Knobs& knobs, const GemmKind& kind) {
  const Plan plan = make_plan(knobs, kind);
  if (is_fp8(kind.in) || kind.grouped || kind.gated()) return "it takes no FP8, groups or gated pairs";
  if (plan.warp_m > knobs.tile_m || plan.warp_n > knobs.tile_n) return "a warp's sums are more than the tile";
  if (plan.threads > kMaxThreads) return "the tile needs more than 256 threads";
  if (knobs.store > knobs.thread_n) return "a thread has fewer columns than it is to store at once";
  if (knobs.store == kVector && kind.out != Dtype::kF32) return "only f32 is stored four at a time";
  if (knobs.async != kAsyncNone && knobs.stages < 2) return "cp.async needs two stages or more";
  if (knobs.stages > larger(plan.a.stages, plan.b.stages)) return "only cp.async can fill more than 2 stages";
  if (size_of(kind.in) != 4 && (knobs.async != kAsyncNone || knobs.load_a > 1 || knobs.load_b > 1)) {
    return "16-bit inputs are widened one by one, which needs async=0, load_a=1 and load_b=1";
  }
  if (plan.tensor_cores &&
      (knobs.thread_m < 4 || knobs.thread_n < 8 || knobs.tile_k < 16 || knobs.stages == 0)) {
    return "TF32 needs at least thread_m=4, thread_n=8, tile_k=16 and stages=1";
  }
  return nullptr;
}

template <class Knobs>
constexpr GemmLaunch make_launch(const Knobs& knobs, const GemmKind& kind) {
  const Plan plan = make_plan(knobs, kind);
  const bool cuts = knobs.max_parts > 1;
  const auto alignment = [&](const OperandPlan& operand) {
    return size_of(kind.in) * (operand.stages > 0 ? operand.piece : 1);
  };
  return {.kind = kind,
          .threads = plan.threads,
          .shared_bytes = 4 * (plan.a.floats() + plan.b.floats()),
          .tile_m = knobs.tile_m,
          .tile_n = knobs.tile_n,
          .tile_k = knobs.tile_k,
          .band = knobs.band,
          .blocks_per_sm = knobs.persistent,
          .dependent_launch = knobs.pdl,
          .max_parts = knobs.max_parts,
          .finish_threads = cuts ? plan.finish_groups * plan.finish_lanes : 0,
          .finish_blocks = cuts ? knobs.tile_m * knobs.tile_n / (plan.finish_lanes * kVector) : 0,
          .a_alignment = alignment(plan.a),
          .b_alignment = alignment(plan.b),
          .d_alignment = knobs.store * size_of(kind.out),
          .n_multiple = knobs.store};
}

}  // namespace tilehound::simt
