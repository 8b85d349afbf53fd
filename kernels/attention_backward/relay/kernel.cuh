// Attention's backward pass for Hopper. A job keeps a tile of keys, with its dK and dV in registers, while
// tiles of queries stream past. Each of two consumer warpgroups owns 64 of the keys. It starts the previous
// step's dQ, this step's dK and dV, and the next step's S and dP, and computes P and dS while the other's
// products run. dQ needs both warpgroups' dS, and by lagging a step it makes neither wait for the other;
// relay.cuh sums it. Blocks are persistent. family.json has the knobs, and plan.h what follows from them.
// Heads of more than 128 have consumers of their own, in wide.cuh.
#pragma once

#include "attention_backward/relay/load.cuh"
#include "attention_backward/relay/prepare.cuh"
#include "attention_backward/relay/wide.cuh"
#include "ptx/grid.cuh"

namespace tilehound::relay {

__device__ __forceinline__ void consume(const BackwardParams& params, u32 warp) {
  const AttentionParams& call = params.forward;
  const u32 group = warp / kGroupWarps;
  const u32 own_keys = group * kGroupRows * kSlabRowBytes;
  const int row = warp * kWarpRows;
  KeyGradient dk, dv;
  RoundedScores p, ds;
  forget(dk);
  forget(dv);
  u32 job = 0;  // These count the block's jobs and steps.
  u32 count = 0;
  const auto wait_for_exchange = [&]() TILEHOUND_INLINE { ptx::wait(exchange_barrier(), (count + 1) % 2); };

  const auto score = [&](int step, bool hides_keys, bool is_first) TILEHOUND_INLINE {
    Scores s, dp;
    multiply_scores(s, KeySlot(job).offset() + own_keys, QuerySlot(count).wait());
    if (is_first) ValueSlot(job).wait();
    multiply_scores(dp, ValueSlot(job).offset() + own_keys, GradientSlot(count).wait());

    ptx::wait_for_products<1>();
    pin_all(s);
    if constexpr (Config::softcap) cap(s, call.tanh_scale);
    if (hides_keys) hide(s, params, job_at(job), step, row);
    if constexpr (!Config::softcap) exponentiate(s, dp, call.base2_scale, QuerySlot(count).stats_address());
    pin_all(s);
    wait_for_exchange();  // Here it also keeps the assembler from waiting for dP before the exponentials.
    ptx::wait_for_products<0>();
    pin_all(dp);
    subtract_delta(dp, GradientSlot(count).stats_address());
    if constexpr (Config::softcap) exponentiate(s, dp, call.base2_scale, QuerySlot(count).stats_address());
    round_scores(ds, [&](int i) { return s[i] * dp[i]; });
    round_scores(p, [&](int i) { return s[i]; });
    share(ds, ds_offset(count), row);
  };
  const auto accumulate_step = [&](int step) TILEHOUND_INLINE {
    // The block's first step has no dQ before it, and multiplies garbage.
    const KeySlot lagging_keys(job - (step == 0));
    Piece dq;
    multiply_piece(dq, group, ds_offset(count - 1), lagging_keys.offset());
    accumulate(dk, ds, QuerySlot(count).offset(), step > 0);
    accumulate(dv, p, GradientSlot(count).offset(), step > 0);
    hand_over<1>(dq, count - 1, warp, call.scale, count > 0);
    if (lane_index() == 0) ptx::arrive(exchange_barrier());
    QuerySlot(count).release_by_warp();
    if (step == 0 && count > 0) lagging_keys.release_by_warp();
    ptx::wait_for_products<0>();
    GradientSlot(count++).release_by_warp();
  };

  // No query sees this warpgroup's keys, as at a causal diagonal, so only its piece of dQ is left to do.
  const auto sit_out_step = [&]() TILEHOUND_INLINE {
    QuerySlot(count).wait();
    QuerySlot(count).release_by_warp();
    GradientSlot(count).wait();
    GradientSlot(count).release_by_warp();
    wait_for_exchange();
    share({}, ds_offset(count), row);
    Piece dq;
    multiply_piece(dq, group, ds_offset(count - 1), KeySlot(job).offset());
    hand_over<0>(dq, count - 1, warp, call.scale);
    if (lane_index() == 0) ptx::arrive(exchange_barrier());
    ++count;
  };

  for (;; ++job) {
    JobSlot(job).wait();
    Steps steps(job_at(job));
    if (steps.count == 0) break;
    const int own_steps = group == 0 ? steps.count : uniform(job_at(job).whole_steps);
    KeySlot(job).wait();
    score(0, steps.next_hides_keys(), true);
#pragma unroll 1
    for (int step = 1; step < own_steps; ++step) {
      accumulate_step(step - 1);
      score(step, steps.next_hides_keys(), false);
    }
    ValueSlot(job).release_by_warp();
    accumulate_step(own_steps - 1);
#pragma unroll 1
    for (int step = own_steps; step < steps.count; ++step) sit_out_step();

    pin_all(dk);
    pin_all(dv);
    const KeySum total(params, job_at(job), warp);
    if (total.is_last()) {
      total.collect(dk, 0);
      total.collect(dv, 1);
      store_rows(dk, call.scale, params.dk, params.dk_strides, call, job_at(job), row);
      store_rows(dv, 1, params.dv, params.dv_strides, call, job_at(job), row);
    } else {
      total.add(dk, 0);
      total.add(dv, 1);
      total.pass_turn();
    }
    JobSlot(job).release_by_warp();
  }

  if (count == 0) return;
  wait_for_exchange();
  Piece dq;
  multiply_piece(dq, group, ds_offset(count - 1), KeySlot(job - 1).offset());
  hand_over<0>(dq, count - 1, warp, call.scale);
}

extern "C" __device__ const BackwardLaunch tilehound_launch = kLaunch;

extern "C" __global__ void __launch_bounds__(kLaunch.prepare_threads)
    tilehound_prepare(const __grid_constant__ BackwardParams params) {
  ptx::let_next_kernel_start();
  if (blockIdx.x == 0) prepare_units(params);
  const u32 query_tiles = params.schedule.query_slots * params.forward.heads;
  // Backwards, so that what the first jobs need is still in L2.
  blockIdx.x < query_tiles ? prepare_queries(params, query_tiles - 1 - blockIdx.x)
                           : prepare_keys(params, blockIdx.x - query_tiles);
}

extern "C" __global__ void __launch_bounds__(kLaunch.threads, 1)
    tilehound_kernel(const __grid_constant__ BackwardParams params,
                     const __grid_constant__ BackwardMaps maps) {
  const u32 warp = common::warp_index();
  if (warp == 0 && ptx::elect_one()) init_barriers();
  __syncthreads();

  if (warp < kConsumerWarps) {
    ptx::claim_registers<kPlan.wide ? 232 : 240>();
    if constexpr (!kPlan.wide) {
      consume(params, warp);
    } else if (warp < kGroupWarps) {
      consume_wide<0, QuerySlot, GradientSlot>(params, warp);
    } else {
      consume_wide<1, GradientSlot, QuerySlot>(params, warp);
    }
    return;
  }
  ptx::give_up_registers<kPlan.wide ? 40 : 24>();
  // The consumers need not wait as well: they touch nothing until they have a job.
  ptx::wait_for_previous_kernel();
  if (warp < kConsumerWarps + kGroups) {
    if (ptx::elect_one()) relay_pieces(params, maps, warp - kConsumerWarps);
  } else if (warp == kConsumerWarps + kGroups) {
    if (ptx::elect_one()) produce(params, maps);
  }
}

}  // namespace tilehound::relay
