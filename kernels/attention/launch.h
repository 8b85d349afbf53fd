// The contract between an attention family and the host's one launcher. Host and device both include it.
//
// A family's source is compiled after a `struct Config` that holds `kind` (an AttentionKind), `features`
// (AttentionFeatures), `compute` (the GPU's capability, such as 90) and one int for each knob. It defines,
// all extern "C":
//
//   __device__ const AttentionLaunch tilehound_launch;                 how to launch it
//   __global__ void tilehound_kernel(AttentionParams, AttentionMaps);
//   __global__ void tilehound_finish(AttentionParams);                 only if max_parts > 1
//
// Stored cubins depend on the layout of these structs. AttentionLaunch and AttentionParams may grow at
// their ends; any other change needs a new kAttentionLaunchVersion.
#pragma once

#include "common/types.h"

namespace tilehound {

// What every kernel knows of its problem at compile time. O = softmax(scale * Q @ K^T, masked) @ V.
struct AttentionKind {
  Dtype type = Dtype::kF16;  // Of Q and O, and of K and V unless they are an FP8 cache.
  int head_size = 128;       // A multiple of 8, at most 256.

  bool operator==(const AttentionKind&) const = default;
};

// The optional parts of AttentionParams. A kernel takes only calls that use just those that it states.
struct AttentionFeatures {
  bool softcap = false;
  bool sinks = false;
  bool key_ranges = false;
  bool paged = false;
  bool fp8_cache = false;  // Only if paged.

  bool operator==(const AttentionFeatures&) const = default;
};

constexpr Dtype cache_type(const AttentionKind& kind, const AttentionFeatures& features) {
  return features.fp8_cache ? Dtype::kE4m3 : kind.type;
}

// The largest length or number of tokens. Sums of three of them fit an int.
constexpr int kMaxLength = 1 << 29;

// Query i sees key j if  diagonal - before <= j <= diagonal + after,  where the diagonal is i, or with
// bottom_right i + keys - queries. A causal mask has after = 0. A query that sees no key gives zeros.
struct AttentionMask {
  int before = kMaxLength;  // Both are from 0 to kMaxLength, which is no limit.
  int after = kMaxLength;
  bool bottom_right = false;

  bool operator==(const AttentionMask&) const = default;
};

// In elements. A head's own elements are contiguous.
struct HeadStrides {
  i64 batch = 0;  // Between the pages of a paged cache. Otherwise ignored with variable lengths.
  i64 head = 0;
  i64 token = 0;
};

// A multiple of 65,536, so that no GEMM's description is taken for one of these.
constexpr int kAttentionLaunchVersion = 1 << 16;

struct AttentionLaunch {
  int version = kAttentionLaunchVersion;
  AttentionKind kind;

  int threads = 0;
  int shared_bytes = 0;
  int cluster = 1;
  int dependent_launch = 0;  // Every block executes griddepcontrol.wait before it touches an operand.

  // A cluster computes a tile of tile_tokens queries of tile_heads heads, tile_keys keys at a step.
  // tile_heads must divide the number of heads that share their keys.
  int tile_tokens = 0;
  int tile_heads = 1;
  int tile_keys = 0;

  // TMA boxes are 64 elements wide, with the 128-byte swizzle. Those of Q and O have tile_heads heads.
  int query_box_tokens = 0;
  int key_box_tokens = 0;

  // Under a causal mask, about this many last rounds of jobs are single tiles, longest first. 0 leaves the
  // tiles in their plain order.
  int sorted_rounds = 0;

  // If max_parts > 1, the tiles of a last round that would leave SMs idle are cut along the keys into at most
  // that many jobs, each with part_floats of scratch. tilehound_finish then runs as a dependent launch, with
  // a grid of (tiles that were cut, tile_heads * the most queries in a tile). For a paged kernel the
  // grid is (clusters, a few rows), and each cluster has two jobs' scratch.
  int max_parts = 1;
  int part_floats = 0;
  int finish_threads = 0;
  int finish_loops = 0;  // Its blocks step through a tile's rows, so its grid may have fewer.

  AttentionFeatures features;
};

// The work, as a list of units that the clusters take in rounds. A strip is all the tiles of tile_heads heads
// of one sequence. The list has up to four sections, in this order:
//
//   paired   a long and a short tile of a strip, so that all units take equally long under a causal mask
//   sorted   the tiles of the remaining strips, longest first
//   plain    tiles, strip by strip; never together with the two above
//   cut      the remaining tiles of the plain order, each as `parts` units
struct AttentionSchedule {
  u32 units = 0;
  u32 clusters = 0;  // In the grid.
  u32 paired_units = 0;
  u32 paired_strips = 0;
  u32 sorted_units = 0;
  u32 whole_units = 0;  // Those that are not cut.
  Divisor strip_tiles;
  Divisor strip_pairs;
  Divisor sorted_strips;
  Divisor sequence_strips;
  Divisor group;  // Heads that share their keys.
  Divisor parts;
};

// K and V as [page, head, slot, element]. A sequence's key j is in slot j % page_size of the page
// table[sequence * table_stride + j / page_size]. Its queries come from query_starts, and total_keys is what
// a row of the table has room for. Slots past a sequence's end or before its window may be NaN. A page of
// only such slots may have anything as its entry in the table.
struct PagedCache {
  const int* table = nullptr;
  const int* lengths = nullptr;  // Each sequence's keys.
  i64 table_stride = 0;
  int pages = 0;
  int page_size = 0;      // A multiple of 16.
  float value_scale = 1;  // Multiplies O.
  bool fp8 = false;       // Its elements are e4m3.

  // Optional, in device memory. They multiply the logits' scale, and value_scale.
  const float* key_factor = nullptr;
  const float* value_factor = nullptr;

  constexpr float key_scale() const { return key_factor == nullptr ? 1 : *key_factor; }
  constexpr float whole_value_scale() const {
    return value_factor == nullptr ? value_scale : value_scale * *value_factor;
  }
};

// What the launcher can prepare for paged_schedule.h. Of the AttentionSchedule, `clusters`, `sequence_strips`
// and `group` are set, and `units` counts the jobs that scratch has room for.
struct PagedSchedule {
  Divisor clusters;
  Divisor gang_clusters;
  Divisor gangs;
  Divisor tile_items;  // A sequence's strips, over gang_clusters.
  Divisor page_size;
  int box_tokens = 0;        // Of K and V: the largest power of two that divides page_size and tile_keys.
  u32 most_uncut_steps = 0;  // A tile that counts as no more is never cut.
  int most_steps = 0;        // No tile counts as more, so that no sum overflows.
};

constexpr float kLeastScale = 0x1p-120F;  // Unlike 0, it keeps an infinity.

// Pointers to Q, K, V and O, and their strides in bytes, are multiples of 16. Those of Q, K and V may be 0.
struct AttentionParams {
  AttentionSchedule schedule;
  int batch = 1;
  int heads = 1;
  int kv_heads = 1;  // Divides heads.
  int queries = 0;   // Of each sequence. With variable lengths, a launcher takes these as hints for
  int keys = 0;      // the schedule, and gives the kernel the totals.
  AttentionMask mask;
  float scale = 1;        // Finite and not negative.
  float base2_scale = 0;  // The launcher's: scale * log2(e), but at least kLeastScale.

  // Variable lengths: both or neither. batch + 1 ascending token numbers in device memory, from 0 to at most
  // total_queries and total_keys. Sequence b has the tokens from starts[b] up to starts[b + 1].
  const int* query_starts = nullptr;
  const int* key_starts = nullptr;
  int total_queries = 0;
  int total_keys = 0;

  const void* q = nullptr;
  const void* k = nullptr;
  const void* v = nullptr;
  void* o = nullptr;
  float* lse = nullptr;      // Optional: each query's log(sum(exp(logits))); -infinity if it sees no key.
  float* scratch = nullptr;  // Arbitrary bytes on entry.
  HeadStrides q_strides;
  HeadStrides k_strides;
  HeadStrides v_strides;
  HeadStrides o_strides;
  HeadStrides lse_strides;

  // A logit becomes softcap * tanh(logit / softcap) before it is masked, and base2_scale is softcap *
  // log2(e). A kernel with this feature is also checked with 0, which is no cap.
  float softcap = 0;
  float tanh_scale = 0;  // The launcher's: scale / softcap.

  // One more logit for each head. It is neither scaled nor capped, and has no value.
  const void* sinks = nullptr;
  Dtype sink_type = Dtype::kF32;  // Or that of Q.

  // Each sequence's first key and end, in device memory; not with variable lengths. Other keys are hidden.
  // The end takes the place of `keys` in a bottom-right mask.
  const int* key_ranges = nullptr;

  PagedCache cache;  // If it has a table, there are query_starts, and no key_starts.
  PagedSchedule paged_schedule;
};

// Coordinates are (element, head, token, batch, 0).
//
// With variable lengths, token t of a sequence that has `length` tokens and ends before token `end` is at
// (element, head, kRaggedEnd - length + t, end, kRaggedEnd). The third dimension ends at kRaggedEnd, so TMA's
// own bounds keep a box out of the next sequence. The last takes kRaggedEnd tokens off again, modulo 2^64
// bytes: TMA has no negative strides, and faults if a map starts outside the memory.
//
// With key ranges or pages, the last two coordinates of K and V together add any offset modulo 2^64 bytes:
// they are its low and high kOffsetBits, in units of 16 bytes. The third dimension again ends at kRaggedEnd.
constexpr int kRaggedEnd = 1 << 30;
constexpr int kOffsetBits = 30;

// The width of an FP8 cache's boxes, and of their swizzle.
constexpr int fp8_box_bytes(int head_size) { return head_size <= 64 ? 64 : 128; }

struct AttentionMaps {
  TensorMap q;
  TensorMap k;
  TensorMap v;
  TensorMap o;
};

}  // namespace tilehound
