// The producers. Each is one thread, and takes every fourth copy of a stage.
#pragma once

#include "gemm/packed/block.cuh"
#include "ptx/bulk_shared.cuh"

namespace tilehound::packed {

// Rows and strips past an edge are not loaded: what is left in their place reaches only sums that are never
// stored. A thread's instructions wait long for one another, so all that can be is worked out once.
class Loader {
  static constexpr ptx::Eviction kKeep = ptx::Eviction::kNormal;
  static constexpr ptx::Eviction kOfWeight = Config::evict ? ptx::Eviction::kFirst : kKeep;
  static constexpr int kStageChunks = kPlan.stage_tiles * kLayout.chunks;

 public:
  __device__ __forceinline__ Loader(const GemmParams& params, const GemmMaps& maps, const Job& job,
                                    int producer)
      : params_(params),
        strips_(params, job),
        slot_(producer),
        chunk_(kProducerWarps - 1 - producer),
        first_row_(job.m),
        rows_(min(Config::tile_m, params.m - job.m)),
        weight_(strips_.address(slot_, 0)) {
    // A group may end anywhere, so its boxes are whole, and reach into the next group.
    if constexpr (Config::kind.grouped) rows_ = Config::tile_m;
    map_ = rows_ < Config::tile_m ? &maps.a_edge : &maps.a;
  }

  // The barrier stays open until this thread arrives, so it may count bytes before it expects them.
  __device__ __forceinline__ void fill(const Ring& ring, int step) const {
    const int tiles = strips_.tiles(step);
    ring.wait_until_empty();
    const u32 barrier = ring.full_barrier();
    u32 bytes = 0;
    if (tiles > 0) {
      bytes = load_weights(ring.stage_address(), step, tiles * kLayout.bytes, barrier);
      bytes += load_a(ring.stage_address(), step, tiles * kLayout.chunks, barrier);
    }
    ptx::arrive_and_expect(barrier, bytes);
  }

 private:
  __device__ __forceinline__ u32 load_weights(u32 stage, u32 step, u32 bytes, u32 barrier) const {
    const char* source = weight_ + u64{step} * kPlan.slot_bytes;
    u32 total = 0;
#pragma unroll
    for (int i = 0; i < kPlan.slots; i += kProducerWarps) {
      if (slot_ + i >= strips_.slots()) break;
      ptx::load_span<kOfWeight>(stage + kPlan.a_bytes + (slot_ + i) * kPlan.slot_bytes,
                                source + i / kHalves * params_.ldb, bytes, barrier);
      total += bytes;
    }
    return total;
  }

  // The tensor map pads K with zeros. FP8's coordinates count pairs.
  __device__ __forceinline__ u32 load_a(u32 stage, int step, int chunks, u32 barrier) const {
    u32 total = 0;
#pragma unroll
    for (int i = 0; i < kStageChunks; i += kProducerWarps) {
      if (chunk_ + i >= chunks) break;
      const ptx::Corner corner{(step * kStageChunks + chunk_ + i) * (kChunkBytes / 2), first_row_, 0};
      ptx::load_box<kKeep>(stage + (chunk_ + i) * kPlan.slab_bytes, map_, corner, barrier);
      total += rows_ * kChunkBytes;
    }
    return total;
  }

  const GemmParams& params_;
  Strips strips_;
  int slot_;  // This thread's first, of the weight and of A.
  int chunk_;
  int first_row_;
  int rows_;
  const char* weight_;
  const TensorMap* map_;
};

}  // namespace tilehound::packed
