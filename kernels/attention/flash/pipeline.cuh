// How the roles of a block wait for one another.
#pragma once

#include "attention/flash/block.cuh"
#include "common/ping_pong.cuh"
#include "common/stage_ring.cuh"

namespace tilehound::flash {

// The tiles of K and V, in the order of their use: K0, K1, V0, K2, V1, and so on across jobs.
using Ring = common::StageRing<Config::stages, kPlan.stage_bytes, kPlan.barrier_offset, Config::cluster>;

// TMA fills that ring itself, or else one of FP8 tiles. From those a warpgroup fills it, unless the consumers
// read them as they are.
constexpr bool kWidens = kFeatures.fp8_cache && !kFewRows;
constexpr int kLoadedBytes = kFeatures.fp8_cache ? kPlan.fp8_stage_bytes : kPlan.stage_bytes;
using LoadRing =
    common::StageRing<kFeatures.fp8_cache ? kPlan.fp8_stages : Config::stages, kLoadedBytes,
                      kFeatures.fp8_cache ? kPlan.fp8_barrier_offset : kPlan.barrier_offset, Config::cluster>;
static_assert(!kFeatures.fp8_cache || (Config::cluster == 1 && Config::consumers < 3));

using PingPong = common::PingPong<Config::turns ? Config::consumers : 1, 1>;

// After the ring's barriers come those of each warpgroup's Q, and then a pair that nobody arrives at.
__device__ __forceinline__ u32 query_full_barrier(u32 group) {
  return shared_address(kPlan.barrier_offset + 16 * (Config::stages + group));
}
__device__ __forceinline__ u32 query_empty_barrier(u32 group) { return query_full_barrier(group) + 8; }

// Left to itself, the assembler waits for a product before the arithmetic that was to hide it. It cannot see
// through this loop, so what `not_negative` depends on stays before it, and the wait after. Waiting for the
// phase before a barrier's first returns at once.
__device__ __forceinline__ void hold_instruction_order(float not_negative = 0) {
  ptx::wait(query_full_barrier(Config::consumers), !(not_negative < 0));
}

// Called by one thread.
__device__ __forceinline__ void init_barriers() {
  LoadRing::init_barriers(kFeatures.paged ? kPageLoaders : 1, kWidens ? kGroupWarps : kConsumerWarps);
  if constexpr (kWidens) Ring::init_barriers(kGroupWarps, kConsumerWarps);
#pragma unroll
  for (u32 group = 0; group <= Config::consumers; ++group) {
    ptx::init_barrier(query_full_barrier(group), 1);
    ptx::init_barrier(query_empty_barrier(group), kGroupWarps);
  }
  ptx::publish_barriers();
}

// A block's jobs are numbered from 0. A warpgroup learns of each together with its Q, so the consumers do
// none of the scheduler's arithmetic, and need no registers to remember a job.
struct JobQueue {
  static __device__ Job& job(u32 number) {
    return reinterpret_cast<Job*>(common::shared_memory + kPlan.job_offset)[number % kQueuedJobs];
  }

  // The producer's side. Returns the barrier on which the loads count their bytes.
  static __device__ u32 acquire(u32 number, u32 group, u32 bytes) {
    ptx::wait(query_empty_barrier(group), ~number & 1);
    ptx::arrive_and_expect(query_full_barrier(group), bytes);
    return query_full_barrier(group);
  }

  // The consumers' side.
  static __device__ const Job& take(u32 number, u32 group) {
    ptx::wait(query_full_barrier(group), number & 1);
    return job(number);
  }

  static __device__ void release_queries(u32 group) {
    if (lane_index() == 0) ptx::arrive(query_empty_barrier(group));
  }
};

}  // namespace tilehound::flash
