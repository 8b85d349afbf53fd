// The two producer threads. Each walks the block's jobs by itself, so neither holds the other back.
#pragma once

#include "attention/flash/pipeline.cuh"
#include "ptx/grid.cuh"

namespace tilehound::flash {

constexpr u32 kQueryBoxes = kFewRows ? 1 : kGroupWarps;  // In a warpgroup's slab.

template <class Visit>
__device__ __forceinline__ void for_each_query_box(Corner corner, u32 group, Visit visit) {
#pragma unroll 1
  for (u32 warp = group * kGroupWarps; warp < group * kGroupWarps + kQueryBoxes; ++warp) {
#pragma unroll
    for (int slab = 0; slab < kPlan.slabs; ++slab) {
      visit(warp_rows_address(kPlan.query_offset, warp) + slab * kQuerySlabBytes,
            in_slab({0, corner.y, corner.z + warp_token(warp), corner.w, corner.v}, slab));
    }
  }
}

// Queues a job, and loads its Q.
__device__ __forceinline__ void start_job(const AttentionParams& params, const AttentionMaps& maps,
                                          const Job& job, u32 number) {
  constexpr u32 kBytes = kQueryBoxes * kPlan.slabs * kPlan.warp_tokens * Config::pack * kSlabRowBytes;
  JobQueue::job(number) = job;
  const Corner corner = query_corner(params, job, job.token);
  // The buffer is free only a step before it is needed again, which is too late to go to DRAM.
  if (!Config::q_registers && number > 0) {
#pragma unroll 1
    for (u32 group = 0; group < Config::consumers; ++group) {
      for_each_query_box(corner, group, [&](u32, Corner box) { ptx::prefetch_box_5d(&maps.q, box); });
    }
  }
#pragma unroll 1
  for (u32 group = 0; group < Config::consumers; ++group) {
    const u32 barrier = JobQueue::acquire(number, group, kBytes);
    for_each_query_box(corner, group, [&](u32 address, Corner box) {
      ptx::load_box_5d<eviction_of(kEvictQueries)>(address, &maps.q, box, barrier);
    });
  }
}

__device__ __forceinline__ void end_jobs(u32 number) {
  JobQueue::job(number).steps = 0;
  for (u32 group = 0; group < Config::consumers; ++group) JobQueue::acquire(number, group, 0);
}

__device__ __forceinline__ void load_queries(const AttentionParams& params, const AttentionMaps& maps) {
  u32 number = 0;
  Jobs::for_each_job(params, cluster_index(),
                     [&](const Job& job) { start_job(params, maps, job, number++); });
  end_jobs(number);
}

// One box of keys, from `row` of the ring's stage on, for all blocks of the cluster.
__device__ __forceinline__ void load_rows(const LoadRing& ring, u32 row, const TensorMap* map,
                                          Corner corner) {
  const u32 barrier = ring.full_barrier();
  constexpr bool kFp8 = kFeatures.fp8_cache;
  constexpr int kRowBytes = kFp8 ? kPlan.fp8_row_bytes : kSlabRowBytes;
  const u32 first = ring.stage_address() + (kFp8 ? kPlan.fp8_offset : 0) + row * kRowBytes;
#pragma unroll
  for (int slab = 0; slab < (kFp8 ? kPlan.fp8_slabs : kPlan.slabs); ++slab) {
    const u32 address = first + slab * Config::tile_keys * kRowBytes;
    const Corner box = in_slab(corner, slab, kFp8 ? kRowBytes : kSlabElements);
    if constexpr (Config::cluster == 1) {
      ptx::load_box_5d<eviction_of(kEvictKeys)>(address, map, box, barrier);
    } else {
      ptx::multicast_box_5d<eviction_of(kEvictKeys)>(address, map, box, barrier, (1 << Config::cluster) - 1);
    }
  }
}

// Each block of a cluster loads its share of the tile's keys.
__device__ __forceinline__ void load_tile(LoadRing& ring, const TensorMap* map, const HeadStrides& strides,
                                          Corner corner) {
  if constexpr (kFeatures.key_ranges) corner = by_offset(corner, strides);
  ring.acquire(kLoadedBytes);
  load_rows(ring, block_rank() * kLaunch.key_box_tokens, map, corner);
  ring.advance();
}

__device__ __forceinline__ void finish_loading(LoadRing& ring, const AttentionParams& params) {
  if (Config::pdl || params.schedule.units > params.schedule.whole_units) ptx::let_next_kernel_start();
  if constexpr (Config::cluster > 1) ring.drain();
}

__device__ __forceinline__ void load_keys_and_values(const AttentionParams& params,
                                                     const AttentionMaps& maps) {
  LoadRing ring;
  Corner previous = corner_of(params, 0, 0, 0, -1, 0);  // No head is negative.
  Jobs::for_each_job(params, cluster_index(), [&](const Job& job) {
    Corner corner = key_corner(params, job, job.first_key + block_rank() * kLaunch.key_box_tokens);
#pragma unroll 1
    for (int step = job.steps; step > 0; --step, corner.z += Config::tile_keys) {
      load_tile(ring, &maps.k, params.k_strides, corner);
      if (previous.y >= 0) load_tile(ring, &maps.v, params.v_strides, previous);
      previous = corner;
    }
  });
  if (previous.y >= 0) load_tile(ring, &maps.v, params.v_strides, previous);
  finish_loading(ring, params);
}

}  // namespace tilehound::flash
