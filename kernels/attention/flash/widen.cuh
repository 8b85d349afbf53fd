// A warpgroup that turns the tiles of an FP8 cache into the 16-bit ones that the consumers know. That is
// exact, so neither Q nor P has to be rounded to FP8.
#pragma once

#include "attention/flash/pipeline.cuh"
#include "ptx/convert.cuh"

namespace tilehound::flash {

// Two f16 numbers that came from e4m3, as two of kType.
__device__ __forceinline__ u32 retyped(u32 halves) {
  if constexpr (kType == Dtype::kF16) return halves;
  // A bf16 number is the upper half of a float.
  return __byte_perm(__float_as_uint(ptx::widen<Dtype::kF16>(halves)),
                     __float_as_uint(ptx::widen<Dtype::kF16>(halves >> 16)), 0x7632);
}

// A pass takes 16 rows of one slab, 8 elements to a thread.
__device__ __forceinline__ void widen_tile(const char* from, char* to) {
  constexpr int kSlabPasses = Config::tile_keys / 16;
  constexpr int kPasses = kPlan.slabs * kSlabPasses;
  constexpr int kBatch = 8;  // Passes whose loads are in flight together.
  const u32 row = threadIdx.x % kGroupThreads / 8;
  const u32 piece = threadIdx.x % 8;
  // Odd rows swap their slabs in pairs, or they would read the same banks as their neighbours.
  const auto slab_of = [&](int pass) { return pass / kSlabPasses ^ (kPlan.slabs % 2 == 0 ? row % 2 : 0); };
  const auto column_of = [&](int pass) { return slab_of(pass) * kSlabElements + 8 * piece; };
  const auto exists = [&](int pass) {
    return pass < kPasses && (kHeadSize % kSlabElements == 0 || column_of(pass) < kHeadSize);
  };
  to += row * kSlabRowBytes + (piece ^ row % 8) * 16;
#pragma unroll
  for (int first = 0; first < kPasses; first += kBatch) {
    uint2 bytes[kBatch] = {};
#pragma unroll
    for (int pass = first; pass < first + kBatch; ++pass) {
      if (!exists(pass)) continue;
      bytes[pass - first] = *reinterpret_cast<const uint2*>(from + fp8_place(row, column_of(pass)) +
                                                            pass % kSlabPasses * 16 * kPlan.fp8_row_bytes);
    }
#pragma unroll
    for (int pass = first; pass < first + kBatch; ++pass) {
      if (!exists(pass)) continue;
      const uint2 low = ptx::widen_e4m3(bytes[pass - first].x);
      const uint2 high = ptx::widen_e4m3(bytes[pass - first].y);
      *reinterpret_cast<uint4*>(to + slab_of(pass) * kKeySlabBytes +
                                pass % kSlabPasses * 16 * kSlabRowBytes) = {retyped(low.x), retyped(low.y),
                                                                            retyped(high.x), retyped(high.y)};
    }
  }
}

// Both rings hold the same tiles in the same order, so all it needs of the jobs is their number.
__device__ __forceinline__ void widen_tiles(const AttentionParams& params) {
  LoadRing loaded;
  Ring ring;
  PagedJobs::for_each_job(params, cluster_index(), [&](const Job& job) {
#pragma unroll 1
    for (int tile = 2 * job.steps; tile > 0; --tile, ring.advance()) {
      ring.wait_until_empty();
      const int stage = loaded.take();
      widen_tile(common::shared_memory + kPlan.fp8_offset + stage * kLoadedBytes,
                 common::shared_memory + ring.stage() * kPlan.stage_bytes);
      ptx::fence_for_async_reads();
      __syncwarp();
      LoadRing::release(stage);
      if (lane_index() == 0) ptx::arrive(ring.full_barrier());
    }
  });
}

}  // namespace tilehound::flash
