// The constants of this config, and the shared memory of a block of either product.
#pragma once

#include "common/stage_ring.cuh"
#include "moe/gather/plan.h"
#include "moe/pairs.cuh"

namespace tilehound::gather {

using common::shared_address;
using common::uniform;
using moe::lane_index;

constexpr MoeKind kKind = Config::kind;
constexpr Dtype kType = kKind.type;
constexpr packed::Layout kLayout{kKind.format};
constexpr bool kSorted = Config::pairs == 0;
constexpr bool kFewPairs = Config::pairs == kMoeWarpPairs;
constexpr int kInputBytes = kKind.fp8() ? 1 : 2;  // Of an element of a product's input.
constexpr int kStepBytes = Config::slabs * kSlabBytes;

template <class T>
__device__ __forceinline__ T* in_shared(int offset) {
  return reinterpret_cast<T*>(common::shared_memory + offset);
}

// A work tile: some of an expert's tokens, times some rows of its weights.
struct Job {
  int expert;
  int row;     // The first of its tokens, among the sorted pairs,
  int rank;    // and among the expert's.
  int tokens;  // 0 ends the work.
  int tile;    // Along the weights' rows.
};

template <bool kIsSecond>
struct Product {
  static constexpr Plan kPlan{Config{}, kKind, kIsSecond};
  static constexpr bool kSecond = kIsSecond;
  static constexpr int kRows = kPlan.rows;
  static constexpr int kTokens = kPlan.tokens;
  static constexpr int kConsumerRows = kPlan.consumer_rows;
  static constexpr int kConsumerWarps = 4 * kPlan.consumers;
  static constexpr int kRowBlocks = kConsumerRows / kWgmmaRows;

  using Ring = common::StageRing<kPlan.stages, kPlan.stage_bytes, kPlan.barrier_offset, 1>;
  using Queue = common::StageRing<kQueuedJobs, 0, kPlan.queue_offset, 1>;

  static __device__ const MoeProduct& of(const MoeParams& params) {
    return kSecond ? params.down : params.up;
  }

  static __device__ int steps(const MoeProduct& product) {
    return ceil_div<u32>(product.k * kInputBytes, kStepBytes);
  }

  // Which of an expert's outputs a tile has in this row.
  static __device__ int output_at(const MoeProduct& product, int tile, u32 row) {
    if constexpr (!kPlan.halves) return tile * kRows + row;
    constexpr u32 kRun = kPlan.run_rows;
    return row / kRun % 2 * (product.n / 2) + tile * (kRows / 2) + row / kConsumerRows * kRun + row % kRun;
  }

  // Of the packed strip that begins with this output.
  static __device__ const char* strip_of(const MoeProduct& product, int expert, u32 output) {
    return product.packed + expert * product.expert_pitch +
           output / packed::kStripRows * layout().strip_bytes(product.k);
  }

  // The packed tiles of a strip in this step.
  static __device__ int tiles_in(const MoeProduct& product, int step) {
    return min(layout().tiles(product.k) - step * kPlan.stage_tiles, kPlan.stage_tiles);
  }

  static constexpr packed::Layout layout() { return packed::Layout(kKind.format); }

  // A slab's scales are its tokens', and then its weights'.
  static __device__ u32 scales(int stage, int slab) {
    return shared_address(kPlan.scale_offset + (stage * Config::slabs + slab) * kPlan.slab_scale_bytes);
  }
};

}  // namespace tilehound::gather
