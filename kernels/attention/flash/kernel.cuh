// Fused attention for Hopper. Two producer threads bring Q, K and V with TMA. Each consumer warpgroup owns 64
// rows of the tile, and at each step starts two products: this step's S = Q @ K^T, and the previous step's
// O += P @ V. It computes the softmax while those, and the other warpgroups', run. Blocks are persistent, and
// the rhythm goes on from one job into the next. family.json has the knobs, and plan.h what follows from
// them. A paged cache has producers of its own, in pages.cuh.
#pragma once

#include "attention/flash/few_rows.cuh"
#include "attention/flash/load.cuh"
#include "attention/flash/mask.cuh"
#include "attention/flash/pages.cuh"
#include "attention/flash/products.cuh"
#include "attention/flash/store.cuh"

namespace tilehound::flash {

#define TILEHOUND_INLINE __attribute__((always_inline))

__device__ __forceinline__ void consume(const AttentionParams& params, const AttentionMaps& maps, u32 warp) {
  const u32 group = warp / kGroupWarps;
  Ring ring;
  const PingPong turn(group);
  Mask mask;
  Softmax softmax(softmax_scale(params));
  Queries q(warp);
  Scores s;
  Probabilities p;
  Output o;
  clear(s);
  clear(o);
  bool o_has_terms = false;
  u32 job = 0;
  int key = 0;  // The first of the step.
  int last_key = 0;

  const auto take_job = [&]() TILEHOUND_INLINE {
    const Job& next = JobQueue::take(job, group);
    const int steps = uniform(next.steps);
    if (steps == 0) return false;
    q.fetch();
    key = uniform(next.first_key);
    last_key = key + (steps - 1) * Config::tile_keys;
    mask.start(params, next, warp);
    return true;
  };
  // Once S has been waited for.
  const auto mask_scores = [&](int keys, bool is_first_step) TILEHOUND_INLINE {
    pin_all(s);
    Ring::release(keys);
    if (Config::q_registers ? is_first_step : key == last_key) JobQueue::release_queries(group);
    if constexpr (kFeatures.softcap) cap(s, params);
    mask.apply(s, key, params, JobQueue::job(job), warp);
  };
  const auto wait_for_output = [&](int values) TILEHOUND_INLINE {
    ptx::wait_for_products<0>();
    pin_all(o);
    Ring::release(values);
  };
  // Starts both products, waits for S, and returns the stage of V.
  const auto multiply = [&](bool is_first_step) TILEHOUND_INLINE {
    const int keys = ring.take();
    turn.wait();
    if constexpr (Config::overlap) q.multiply(s, keys);
    const int values = ring.take();
    p.multiply(o, values, o_has_terms);
    if constexpr (!Config::overlap) {
      wait_for_output(values);
      q.multiply(s, keys);
    }
    turn.pass();
    ptx::wait_for_products<Config::overlap>();
    mask_scores(keys, is_first_step);
    return values;
  };

  if (!take_job()) {
    turn.wait();
    return turn.pass_finally();
  }
  // The block's first step has no P yet.
  const int keys = ring.take();
  turn.wait();
  q.multiply(s, keys);
  turn.pass();
  ptx::wait_for_products<0>();
  mask_scores(keys, true);
  softmax.prepare_first(s);
  softmax.finish_first(s, p);

  while (true) {
#pragma unroll 1
    while (key != last_key) {
      key += Config::tile_keys;
      const int values = multiply(false);
      softmax.prepare_next(s);
      if constexpr (Config::overlap) wait_for_output(values);
      softmax.finish_next(s, p, o);
      o_has_terms = true;
    }
    ++job;
    if (!take_job()) break;

    // A job's first step also completes the previous job's O.
    const int values = multiply(true);
    const RowStats finished = softmax.stats();
    softmax.prepare_first(s);
    if constexpr (Config::overlap) {
      hold_instruction_order();
      wait_for_output(values);
    }
    softmax.finish_first(s, p);
    store(o, finished, params, maps, JobQueue::job(job - 1), warp);
    o_has_terms = false;
  }

  // The block's last has no S.
  turn.wait();
  const int values = ring.take();
  p.multiply(o, values, o_has_terms);
  turn.pass_finally();
  wait_for_output(values);
  store(o, softmax.stats(), params, maps, JobQueue::job(job - 1), warp);
  // TMA reads shared memory, so the block must outlive its stores' reads.
  if constexpr (Config::store == kStoreStaged) ptx::wait_for_store_reads();
}

__device__ __forceinline__ void set_up(const AttentionMaps& maps, u32 warp) {
  if (warp == kConsumerWarps && ptx::elect_one()) {
    ptx::prefetch_map(&maps.q);
    ptx::prefetch_map(&maps.k);
    ptx::prefetch_map(&maps.v);
    if constexpr (Config::store == kStoreStaged) ptx::prefetch_map(&maps.o);
  }
  if (warp == 0 && ptx::elect_one()) init_barriers();
  __syncthreads();
  if constexpr (Config::cluster > 1) {
    ptx::cluster_arrive();
    ptx::cluster_wait();
  }
}

extern "C" __device__ const AttentionLaunch tilehound_launch = kLaunch;

extern "C" __global__ void __launch_bounds__(kLaunch.threads, 1)
    tilehound_kernel(const __grid_constant__ AttentionParams params,
                     const __grid_constant__ AttentionMaps maps) {
  const u32 warp = common::warp_index();
  set_up(maps, warp);

  if (warp >= kConsumerWarps) {
    if constexpr (kPlan.registers.producer > 0) ptx::give_up_registers<kPlan.registers.producer>();
    // Dense consumers need not wait as well: they write only what they made of the producers' loads.
    if constexpr (Config::pdl) ptx::wait_for_previous_kernel();
    if constexpr (kFeatures.paged) {
      produce_from_pages(params, maps, warp - kConsumerWarps);
    } else if (warp == kConsumerWarps) {
      if (ptx::elect_one()) load_keys_and_values(params, maps);
    } else if (warp == kConsumerWarps + 1) {
      if (ptx::elect_one()) load_queries(params, maps);
    }
  } else {
    if constexpr (kFeatures.paged) {
      if (warp == 0) prefetch_tables(params);
      if constexpr (Config::pdl) ptx::wait_for_previous_kernel();  // It may write the cache's factors.
    }
    if constexpr (kPlan.registers.producer > 0) ptx::claim_registers<kPlan.registers.consumer>();
    kFewRows ? consume_few_rows(params, maps, warp) : consume(params, maps, warp);
  }
}

// Without the bounds, the assembler saves registers by waiting for each part before it loads the next.
extern "C" __global__ void __launch_bounds__(kLaunch.finish_threads, 1)
    tilehound_finish(const __grid_constant__ AttentionParams params) {
  if constexpr (Config::parts > 1) {
    if constexpr (Config::pdl) ptx::let_next_kernel_start();
    Job job;
    u32 parts = params.schedule.parts.value;
    if constexpr (kFeatures.paged) {
      parts = PagedJobs::tile_to_join(params, blockIdx.x, job);
      // Idle blocks make room at once, but some must keep this kernel from ending before the first.
      if (parts == 0 && blockIdx.x > 0) return;
    } else {
      job = Jobs::job_of(params, params.schedule.whole_units + blockIdx.x * parts, false);
    }
    ptx::wait_for_previous_kernel();
    if (kFeatures.paged ? parts == 0 || 2 * threadIdx.x >= kHeadSize : job.steps == 0) return;
    const u32 rows = min(kLaunch.tile_tokens, job.queries - job.token) * Config::pack;
#pragma unroll 1
    for (u32 row = blockIdx.y; row < rows; row += gridDim.y)
      join_parts(params, {job, row}, parts, 2 * threadIdx.x);
  }
}

}  // namespace tilehound::flash
