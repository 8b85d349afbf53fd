// The producers. Each is one thread, and takes every fourth copy of a stage.
#pragma once

#include "gemm/packed/block.cuh"
#include "ptx/bulk_shared.cuh"

namespace tilehound::packed {

// Rows and strips past an edge are not loaded: what is left in their place reaches only sums that are never
// stored.
class Loader {
  static constexpr ptx::Eviction kKeep = ptx::Eviction::kNormal;
  static constexpr ptx::Eviction kOfWeight = Config::evict ? ptx::Eviction::kFirst : kKeep;

 public:
  __device__ __forceinline__ Loader(const GemmParams& params, const GemmMaps& maps, const Job& job,
                                    int producer)
      : params_(params),
        strips_(params, job),
        producer_(producer),
        first_row_(job.m),
        rows_(min(Config::tile_m, (Config::kind.grouped ? job.group_end : params.m) - job.m)) {
    // A group may end anywhere, so its boxes are whole, and reach into the next group.
    if (Config::wgmma && Config::kind.grouped) rows_ = Config::tile_m;
    map_ = rows_ < Config::tile_m ? &maps.a_edge : &maps.a;
  }

  __device__ __forceinline__ void prefetch_map() const {
    if constexpr (Config::wgmma) ptx::prefetch_map(map_);
  }

  __device__ __forceinline__ void prefetch(int step) const {
    for_each_slot(step,
                  [](u32, const char* source, u32 bytes) { ptx::prefetch_span<kOfWeight>(source, bytes); });
  }

  // The barrier stays open until this thread arrives, so it may count bytes before it expects them.
  __device__ __forceinline__ void fill(const Ring& ring, int step) const {
    ring.wait_until_empty();
    const u32 stage = ring.stage_address();
    const u32 barrier = ring.full_barrier();
    u32 total = 0;
    for_each_slot(step, [&](u32 offset, const char* source, u32 bytes) {
      ptx::load_span<kOfWeight>(stage + offset, source, bytes, barrier);
      total += bytes;
    });

    const int chunks = strips_.tiles(step) * kLayout.chunks;
    const int first_chunk = step * kPlan.stage_tiles * kLayout.chunks;
    const int pieces = Config::wgmma ? chunks : chunks > 0 ? rows_ : 0;
#pragma unroll 1
    for (int i = kProducerWarps - 1 - producer_; i < pieces; i += kProducerWarps) {
      const u32 destination = stage + i * kPlan.a_pitch;
      if constexpr (Config::wgmma) {
        ptx::load_box<kKeep>(destination, map_, {(first_chunk + i) * (kChunkBytes / 2), first_row_, 0},
                             barrier);
      } else {
        const u16* row = static_cast<const u16*>(params_.a) + (first_row_ + i) * params_.lda;
        ptx::load_span<kKeep>(destination, row + first_chunk * (kChunkBytes / 2), chunks * kChunkBytes,
                              barrier);
      }
      total += (Config::wgmma ? rows_ : chunks) * kChunkBytes;
    }
    ptx::arrive_and_expect(barrier, total);
  }

 private:
  template <class Copy>
  __device__ __forceinline__ void for_each_slot(int step, Copy copy) const {
    const int tiles = strips_.tiles(step);
#pragma unroll 1
    for (int slot = producer_; slot < strips_.slots() && tiles > 0; slot += kProducerWarps)
      copy(kPlan.a_bytes + slot * kPlan.slot_bytes, strips_.address(slot, step), tiles * kLayout.bytes);
  }

  const GemmParams& params_;
  Strips strips_;
  int producer_;
  int first_row_;
  int rows_;
  const TensorMap* map_;
};

}  // namespace tilehound::packed
