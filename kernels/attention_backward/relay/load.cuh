// The producer thread, which takes jobs and loads their operands.
#pragma once

#include "attention_backward/relay/pipeline.cuh"

namespace tilehound::relay {

// Keys that no query sees lie outside the map, and read as zeros.
__device__ __forceinline__ ptx::Corner5d key_corner(const AttentionParams& call, const Job& job,
                                                    const HeadStrides& strides) {
  const Sequence& sequence = job.sequence;
  if (call.key_ranges == nullptr)
    return corner_of(call, sequence.index, sequence.key_start, sequence.key_end, job.kv_head, job.key);
  const int first = kRaggedEnd - sequence.key_end;
  const u64 offset = (u64{u32(sequence.index)} * strides.batch - u64{u32(first)} * strides.token) * 2 / 16;
  return {0, job.kv_head, first + job.key, int(offset % (1 << kOffsetBits)), int(offset >> kOffsetBits)};
}

__device__ __forceinline__ ptx::Corner5d in_slab(ptx::Corner5d corner, int slab) {
  corner.x = slab * kSlabElements;
  return corner;
}

__device__ __forceinline__ void prefetch_tile(const TensorMap* map, ptx::Corner5d corner) {
#pragma unroll
  for (int slab = 0; slab < kPlan.slabs; ++slab) ptx::prefetch_box_5d(map, in_slab(corner, slab));
}

template <class AnySlot>
__device__ __forceinline__ void load_keys(AnySlot slot, const TensorMap* map, ptx::Corner5d corner) {
  const u32 barrier = slot.acquire(kPlan.key_bytes);
#pragma unroll
  for (int slab = 0; slab < kPlan.slabs; ++slab) {
    ptx::load_box_5d<ptx::Eviction::kFirst>(shared_address(slot.offset() + slab * kKeySlabBytes), map,
                                            in_slab(corner, slab), barrier);
  }
}

template <class AnySlot>
__device__ __forceinline__ void load_queries(AnySlot slot, const TensorMap* map, ptx::Corner5d corner,
                                             const float* stats) {
  const u32 barrier = slot.acquire(kPlan.stage_bytes + kStatsBytes);
#pragma unroll
  for (int slab = 0; slab < kPlan.slabs; ++slab) {
    ptx::load_box_5d<ptx::Eviction::kNormal>(shared_address(slot.offset() + slab * kQuerySlabBytes), map,
                                             in_slab(corner, slab), barrier);
  }
  ptx::load_bytes(slot.stats_address(), stats, kStatsBytes, barrier);
}

// A unit is taken as late as can be, so that jobs start in the order of their units.
__device__ __forceinline__ bool take_job(const BackwardParams& params, Job& job) {
  do {
    const u32 unit = atomicAdd(params.next_unit, 1);
    job.steps = 0;
    if (unit >= params.schedule.units) return false;
    Jobs::find_job(params, unit, job);
  } while (job.steps == 0);
  return true;
}

// Loads go in the order in which the previous job frees their buffers.
__device__ __forceinline__ void produce(const BackwardParams& params, const BackwardMaps& maps) {
  const AttentionParams& call = params.forward;
  for (u32 number = 0, count = 0;; ++number) {
    JobSlot(number).wait_until_empty();
    Job& job = job_at(number);
    const bool found = take_job(params, job);
    ptx::arrive(JobSlot(number).full_barrier());
    if (!found) return;

    if constexpr (kPlan.key_stages > 1) {
      load_keys(KeySlot(number), &maps.k, key_corner(call, job, call.k_strides));
    } else {
      prefetch_tile(&maps.k, key_corner(call, job, call.k_strides));
    }
    prefetch_tile(&maps.v, key_corner(call, job, call.v_strides));
#pragma unroll 1
    for (int step = 0; step < job.steps; ++step, ++count) {
      const QueryTile tile(params, job, step);
      const float* stats = params.row_stats + u64{tile.index} * (2 * kTileQueries);
      // The first key tile to take these queries has to wait for DRAM.
      if (tile.tile >= job.begins_from) {
        prefetch_tile(&maps.q, tile.corner(params, job));
        prefetch_tile(&maps.d_o, tile.corner(params, job));
        ptx::prefetch_bytes(stats, 2 * kStatsBytes);
      }
      load_queries(QuerySlot(count), &maps.q, tile.corner(params, job), stats);
      if (step == 0 && kPlan.gradient_stages == 1)
        load_keys(ValueSlot(number), &maps.v, key_corner(call, job, call.v_strides));
      load_queries(GradientSlot(count), &maps.d_o, tile.corner(params, job), stats + kTileQueries);
      if (step == 0 && kPlan.gradient_stages > 1)
        load_keys(ValueSlot(number), &maps.v, key_corner(call, job, call.v_strides));
      if (step == 0 && kPlan.key_stages == 1)
        load_keys(KeySlot(number), &maps.k, key_corner(call, job, call.k_strides));
    }
  }
}

}  // namespace tilehound::relay
