// Heads of more than 128 elements. A job has 64 keys, and the warpgroups divide the products: the first
// computes S, P and dV, and the second dP, dS and dK. Each has two pieces of a step's dQ, and computes the
// later one during the next step, when its buffer is free again.
#pragma once

#include "attention_backward/relay/softmax.cuh"
#include "attention_backward/relay/store.cuh"

namespace tilehound::relay {

enum NamedBarrier { kWeightsWritten = 1, kSlopesWritten, kOwnSlopesWritten };

// P goes in fp32 from a thread of the first warpgroup to the same thread of the second.
__device__ __forceinline__ u32 weights_address(int element) {
  return shared_address(kPlan.weight_offset) + 16 * (threadIdx.x % 128) + 512 * element;
}

// From S to the rounded P.
__device__ __forceinline__ void make_weights(Scores& s, RoundedScores& p, const BackwardParams& params,
                                             const Job& job, bool hides, int step, int row, u32 lse_address) {
  Scores slopes;
#pragma unroll
  for (int i = 0; i < kTileQueries / 2; ++i) slopes[i] = 1;
  if constexpr (Config::softcap) cap(s, params.forward.tanh_scale);
  if (hides) hide(s, params, job, step, row);
  exponentiate(s, slopes, params.forward.base2_scale, lse_address);
#pragma unroll
  for (int i = 0; i < kTileQueries / 2; i += 4) {
    ptx::store_shared(weights_address(i), {s[i] * slopes[i], s[i + 1] * slopes[i + 1],
                                           s[i + 2] * slopes[i + 2], s[i + 3] * slopes[i + 3]});
  }
  ptx::pass_group<kWeightsWritten, 256>();
  round_scores(p, [&](int i) { return s[i]; });
}

// From dP to the rounded dS, which it also shares.
__device__ __forceinline__ void make_slopes(Scores& dp, RoundedScores& ds, u32 count, int row) {
  subtract_delta(dp, GradientSlot(count).stats_address());
  ptx::sync_group<kWeightsWritten, 256>();
#pragma unroll
  for (int i = 0; i < kTileQueries / 2; i += 4) {
    const float4 weights = ptx::load_shared(weights_address(i));
    dp[i] *= weights.x, dp[i + 1] *= weights.y, dp[i + 2] *= weights.z, dp[i + 3] *= weights.w;
  }
  round_scores(ds, [&](int i) { return dp[i]; });
  share(ds, ds_offset(count), row);
  ptx::fence_for_async_reads();
  ptx::pass_group<kSlopesWritten, 256>();
}

// Scores are made of the tiles in `Scored`, and then weigh those in `Weighed`.
template <int kGroup, class Scored, class Weighed>
__device__ __forceinline__ void consume_wide(const BackwardParams& params, u32 warp) {
  constexpr bool kHasLatePiece = kGroups + kGroup < kPlan.pieces;
  const AttentionParams& call = params.forward;
  const int row = warp % kGroupWarps * kWarpRows;
  KeyGradient sum;
  forget(sum);
  u32 pieces = 0;  // That have been handed over.
  u32 count = 0;   // The block's steps.

  for (u32 job = 0;; ++job) {
    JobSlot(job).wait();
    Steps steps(job_at(job));
    if (steps.count == 0) return;
    Scores scores;
    RoundedScores rounded;
    Piece dq;
    const auto start_scores = [&]() TILEHOUND_INLINE {
      multiply_scores(scores, kGroup == 0 ? kPlan.key_offset : kPlan.value_offset, Scored(count).wait());
    };
    const auto finish_scores = [&](int step) TILEHOUND_INLINE {
      ptx::wait_for_products<0>();
      pin_all(scores);
      if constexpr (kGroup == 0) {
        make_weights(scores, rounded, params, job_at(job), steps.next_hides_keys(), step, row,
                     Scored(count).stats_address());
      } else {
        make_slopes(scores, rounded, count, row);
      }
      __syncwarp();
      Scored(count).release_by_warp();
      if (step + 1 == steps.count) ValueSlot(job).release_by_warp();
    };
    // Adds a step to the sum, and leaves its early piece under way.
    const auto accumulate_step = [&](int step) TILEHOUND_INLINE {
      // A job's first step has no piece before it, and multiplies garbage.
      if constexpr (kHasLatePiece)
        multiply_piece(dq, kGroups + kGroup, ds_offset(count + 1), kPlan.key_offset);
      accumulate(sum, rounded, Weighed(count).wait(), step > 0);
      if constexpr (kHasLatePiece) {
        hand_over<1>(dq, pieces, warp, call.scale, step > 0);
        pieces += step > 0;
      }
      ptx::wait_for_products<0>();
      Weighed(count).release_by_warp();
      kGroup == 0 ? ptx::sync_group<kSlopesWritten, 256>() : ptx::sync_group<kOwnSlopesWritten, 128>();
      multiply_piece(dq, kGroup, ds_offset(count++), kPlan.key_offset);
    };

    ValueSlot(job).wait();
    if (kGroup == 0) KeySlot(job).wait();
    start_scores();
    if (kGroup == 1) KeySlot(job).wait();
    finish_scores(0);
#pragma unroll 1
    for (int step = 1; step < steps.count; ++step) {
      accumulate_step(step - 1);
      start_scores();
      hand_over<1>(dq, pieces++, warp, call.scale);
      finish_scores(step);
    }
    accumulate_step(steps.count - 1);
    Piece late;
    if constexpr (kHasLatePiece)
      multiply_piece(late, kGroups + kGroup, ds_offset(count + 1), kPlan.key_offset);
    ptx::wait_for_products<0>();
    KeySlot(job).release_by_warp();
    hand_over<0>(dq, pieces++, warp, call.scale);
    if constexpr (kHasLatePiece) hand_over<0>(late, pieces++, warp, call.scale);

    pin_all(sum);
    const KeySum total(params, job_at(job), warp);
    if (total.is_last()) {
      total.collect(sum, 0);
      store_rows(sum, kGroup == 0 ? 1 : call.scale, kGroup == 0 ? params.dv : params.dk,
                 kGroup == 0 ? params.dv_strides : params.dk_strides, call, job_at(job), row);
    } else {
      total.add(sum, 0);
      total.pass_turn();
    }
    JobSlot(job).release_by_warp();
  }
}

}  // namespace tilehound::relay
