// The contract between a GEMM family and the host's one launcher. Host and device both include it.
//
// A family's source is compiled after a `struct Config` that holds `kind` (a GemmKind), `compute` (the GPU's
// capability, such as 90) and one int for each knob. It defines, all extern "C":
//
//   __device__ const GemmLaunch tilehound_launch;                      how to launch it
//   __global__ void tilehound_kernel(GemmParams [, GemmMaps]);         the maps only if it declares boxes
//   __global__ void tilehound_finish(GemmParams);                      only if it declares finish_threads
//   __global__ void tilehound_prepass(GemmParams, GemmParams);         only if it declares prepass_threads
//
// Stored cubins depend on the layout of these structs. GemmLaunch and GemmParams may grow at their ends; any
// other change needs a new kGemmLaunchVersion.
#pragma once

#include "common/types.h"
#include "gemm/formula.h"
#include "packed/format.h"

namespace tilehound {

// What an FP8 operand's elements are multiplied by.
enum class Scaling : unsigned char {
  kNone,
  kTensor,  // One scale for A, and one for B.
  kRow,     // One for each row of A, and each column of B.
  kBlock,   // One for each kScaleBlock of K in a row of A, and each square of that side in B.
  // As kBlock, but A comes in D's 16-bit type and without scales. With x the largest magnitude in a block, or
  // 1e-20 if that is more, its elements are multiplied by 448 / x and rounded to e4m3, and its scale is x /
  // 448.
  kDynamic,
};
constexpr int kScaleBlock = 128;

// All that a kernel knows of its problem at compile time. D = alpha * A @ B + beta * C + bias, or a formula.
struct GemmKind {
  Dtype in = Dtype::kF16;   // A and B.
  Dtype out = Dtype::kF16;  // C, D and the bias.
  bool a_k_major = true;    // A[m, k] is at m * lda + k; otherwise at k * lda + m.
  bool b_k_major = true;    // B[k, n] is at n * ldb + k; otherwise at k * ldb + n.
  bool bias = false;        // One value for each column.
  bool reads_c = false;     // Beta is not 0, or the formula has a residual.

  Scaling scaling = Scaling::kNone;  // FP8 has scales, and no other type has.
  bool fast_sums = false;  // FP8's sums stay in the tensor cores' 14 bits, and not just for 128 products.
  bool mixed_fp8 = false;  // B is of the other FP8 type.
  bool grouped = false;    // Each matrix of B's batch multiplies its own rows of one A; see group_ends.
  Formula formula;
  packed::Format format = packed::Format::kDense;  // B's. A packed B expands to b_type().

  constexpr bool is_packed() const { return format != packed::Format::kDense; }
  constexpr Dtype b_type() const {
    return !mixed_fp8 ? in : in == Dtype::kE4m3 ? Dtype::kE5m2 : Dtype::kE4m3;
  }
  constexpr Dtype a_type() const { return scaling == Scaling::kDynamic ? out : in; }
  constexpr bool has_block_scales() const {
    return scaling == Scaling::kBlock || scaling == Scaling::kDynamic;
  }
  constexpr bool gated() const { return formula.uses(Op::kGate) || formula.uses(Op::kUp); }
  constexpr bool allows_siblings() const {
    return size_of(in) == 2 && b_k_major && !reads_c && !grouped && formula.empty() && !is_packed();
  }
  // Of C, D and the column scales.
  template <class T>
  constexpr T output_columns(T n) const {
    return gated() ? n / 2 : n;
  }

  bool operator==(const GemmKind&) const = default;
};

// A TMA box, in elements, or in pairs of FP8 elements. The swizzle is as wide as the inner side. All zero
// where a matrix needs no map.
struct Box {
  int inner = 0;
  int outer = 0;
};

constexpr int kGemmLaunchVersion = 3;  // Version 2, whose kind has no format, is still read.
constexpr int kMaxGroups = 512;

struct GemmLaunch {
  int version = kGemmLaunchVersion;
  GemmKind kind;

  int threads = 0;
  int shared_bytes = 0;

  // A block computes a tile of D, tile_k of K at a step. A cluster is cluster_m x cluster_n tiles, each
  // computed by cluster_k blocks that share its steps.
  int tile_m = 0;
  int tile_n = 0;
  int tile_k = 0;
  int cluster_m = 1;
  int cluster_n = 1;
  int cluster_k = 1;

  int band = 1;              // Cluster tiles are ordered in bands this many high; see GemmSchedule.
  int blocks_per_sm = 0;     // Persistent blocks to start for each SM. 0 starts a cluster for every job.
  int dependent_launch = 0;  // Every block executes griddepcontrol.wait before it touches an operand.

  // If max_parts > 1, the tiles of a last wave that would leave most SMs idle are cut along K into at most
  // that many jobs. Each block of such a job gets tile_m * tile_n floats of scratch. tilehound_finish then
  // runs, with finish_blocks blocks for each block tile that was cut.
  int max_parts = 1;
  int finish_threads = 0;
  int finish_blocks = 0;

  Box a_box;
  Box b_box;
  Box d_box;

  // What the kernel requires of a call. An alignment is in bytes, of the pointer and of both strides.
  int a_alignment = 2;
  int b_alignment = 2;
  int d_alignment = 2;
  int n_multiple = 1;
  int min_k = 0;
  int c_alignment = 1;

  Box c_box;

  int separate_halves = 0;  // It heeds up_shift and up_bias_shift.
  int takes_siblings = 0;   // It heeds GemmParams::siblings, if each is whole tiles wide.

  int sums_in_own_order =
      0;  // Even with K in one block, its bits may differ from those of the family's others.

  // With Scaling::kDynamic, tilehound_prepass may run first, with a warp for each 8 rows and kScaleBlock of
  // K. It writes its first argument's A, quantised, to the second's, which is in scratch. The kernel gets
  // that.
  int prepass_threads = 0;
};

// The work, as a list of jobs (work tiles) that clusters take in turn. A job is a cluster tile, or a part of
// one's steps. Tiles are ordered batch by batch, band by band, and within a band column by column, so that
// the tiles in flight share their operands in L2.
struct GemmSchedule {
  u32 jobs = 0;
  u32 clusters = 0;    // In the grid.
  u32 whole_jobs = 0;  // The first jobs are whole tiles; each later tile is `parts` jobs.
  u32 columns = 0;     // Of cluster tiles.
  u32 full_bands = 0;
  u32 steps = 0;        // Of a whole tile.
  u32 slice_steps = 0;  // Of a part, or of one of cluster_k blocks...
  u32 long_slices = 0;  // ...except that this many have one step more.
  // About how many clusters in flight read the same rows of A, and columns of B. Powers of two.
  u32 a_readers = 1;
  u32 b_readers = 1;
  Divisor batch_tiles;
  Divisor band_tiles;
  Divisor last_band_height;
  Divisor parts;
};

// An FP8 operand's scales. A line is a row of A or a column of B; in B with Scaling::kBlock, kScaleBlock
// columns. Strides are in elements, and ignored along what the scales do not vary with.
struct Scales {
  const float* data = nullptr;
  int line_stride = 0;
  int block_stride = 0;  // Along K.
  i64 batch_stride = 0;
};

// The weights of one of several layers that share their input. They are B's columns from `first` on.
struct Sibling {
  int first = 0x7fffffff;
  int matrix = 0;              // They begin this many times stride_b after `b`.
  const void* bias = nullptr;  // Its own, or null.
};
constexpr int kLaterSiblings = 2;

// Strides are in elements. C and D are row-major, and may be the same matrix. If K is 0, A and B may be null.
// A packed B's are in bytes, as is up_shift, and ldb leads from one strip to the next.
struct GemmParams {
  GemmSchedule schedule;
  int m = 0;
  int n = 0;
  int k = 0;
  int batch = 1;
  float alpha = 1;
  float beta = 0;
  const void* a = nullptr;
  const void* b = nullptr;
  const void* c = nullptr;
  const void* bias = nullptr;
  void* d = nullptr;
  float* scratch = nullptr;  // Arbitrary bytes on entry.
  i64 lda = 0;
  i64 ldb = 0;
  i64 ldc = 0;
  i64 ldd = 0;
  i64 stride_a = 0;  // From one matrix of a batch to the next. All but D's may be 0.
  i64 stride_b = 0;
  i64 stride_c = 0;
  i64 stride_d = 0;

  const float* row_scale = nullptr;     // One for each row of D, through the whole batch.
  const float* column_scale = nullptr;  // One for each column of D.
  Scales a_scales;
  Scales b_scales;

  // Grouped, `batch` counts the groups, at most kMaxGroups, and `m` the rows of all. Group g has the rows
  // from group_ends[g - 1], or 0, up to group_ends[g]; rows of D after the last group are left as they are.
  // The batch strides of A, its scales, C and D are 0. Ends outside 0 to m are clamped.
  const int* group_ends = nullptr;  // In device memory.
  i64 stride_bias = 0;              // From one group to the next. A batch shares its bias.

  // How far a gated pair's up half lies from where it would follow the gate's, in B and in the bias. A tensor
  // map has no negative strides, so with the launcher's up_first, it delivers the up half before the gate's.
  i64 up_shift = 0;
  i64 up_bias_shift = 0;
  int up_first = 0;

  // With siblings, `batch` is 1, and the first of them has `bias` and this `matrix`.
  int first_matrix = 0;
  Sibling siblings[kLaterSiblings];

  constexpr i64 packed_up_distance() const { return n / (2 * packed::kStripRows) * ldb + up_shift; }
  constexpr bool has_siblings() const { return siblings[0].first < n; }
  constexpr Sibling sibling_at(int column) const {
    Sibling found{0, first_matrix, bias};
    for (const Sibling& later : siblings) found = column >= later.first ? later : found;
    return found;
  }
};

// Coordinates are (inner, outer, batch); a matrix whose batch stride is 0 has only batch 0. A box that hangs
// over an edge is slow, so a K-major operand has a second map, whose box has just the rows that are left over
// after its last whole box.
//
// Grouped, A has no second map. A gated pair's B comes with 8 rows of each half in turn: its coordinates are
// (inner, 0, 0, outer / 16, batch). FP8's inner coordinates count pairs.
struct GemmMaps {
  TensorMap a;
  TensorMap b;
  TensorMap d;
  TensorMap a_edge;
  TensorMap b_edge;
};

// What a kernel takes instead if it declares c_box.
template <bool kWithC>
struct GemmMapsWith : GemmMaps {};

template <>
struct GemmMapsWith<true> : GemmMaps {
  TensorMap c;
};

}  // namespace tilehound
