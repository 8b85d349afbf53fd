// From S and dP to P and dS, for a warp's 16 keys.
#pragma once

#include "attention_backward/relay/products.cuh"
#include "ptx/math.cuh"

namespace tilehound::relay {

// A job's steps, as the consumers count them.
class Steps {
 public:
  __device__ explicit Steps(const Job& job)
      : count(uniform(job.steps)),
        pass_steps_(uniform(job.pass_steps)),
        first_clear_(uniform(job.first_clear_step)),
        clear_(uniform(job.clear_steps)) {}

  // Is asked once for each step.
  __device__ bool next_hides_keys() {
    const bool hides = u32(in_pass_ - first_clear_) >= clear_;
    if (++in_pass_ == pass_steps_) in_pass_ = 0;
    return hides;
  }

  const int count;

 private:
  int pass_steps_;
  int first_clear_;
  u32 clear_;
  int in_pass_ = 0;
};

// Makes minus infinity of each score whose query does not see its key. `row` is the warp's first in the tile.
__device__ __forceinline__ void hide(Scores& scores, const BackwardParams& params, const Job& job, int step,
                                     int row) {
  const AttentionMask& mask = params.forward.mask;
  const int lane = fresh_lane_index();
  const int origin = Jobs::query_tile(params.schedule, job, step) * kTileQueries + 2 * (lane % 4);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int key = job.key + row + lane / 4 + 8 * half;
    // Counted from the thread's first column.
    const int diagonal = key - job.sequence.shift - origin;
    const int first = opaque(key < job.sequence.key_end ? diagonal - mask.after : 3 * kMaxLength);
    const u32 reach = mask.after + mask.before;
#pragma unroll
    for (int i = 0; i < kTileQueries / 2; ++i) {
      if (row_of(i) == half && u32(column_of(i)) - u32(first) > reach) scores[i] = -infinity();
    }
  }
}

// Calls visit(i, statistic) for each of a thread's elements, with the log-sum-exp or the delta of its query.
template <class Visit>
__device__ __forceinline__ void for_each_element(u32 stats_address, Visit visit) {
#pragma unroll
  for (int first = 0; first < kTileQueries / 2; first += 8) {
    const float4 loaded = ptx::load_shared(stats_address + 16 * (lane_index() % 4) + 8 * first);
    const float stats[] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
    for (int i = 0; i < 8; ++i) visit(first + i, stats[i / 4 * 2 + i % 2]);
  }
}

__device__ __forceinline__ void subtract_delta(Scores& dp, u32 delta_address) {
  for_each_element(delta_address, [&](int i, float delta) TILEHOUND_INLINE { dp[i] -= delta; });
}

// With a soft cap, S first becomes its tanh.
__device__ __forceinline__ void cap(Scores& scores, float tanh_scale) {
#pragma unroll
  for (int i = 0; i < kTileQueries / 2; ++i) scores[i] = ptx::approximate_tanh(scores[i] * tanh_scale);
}

// It is 0 for a hidden score.
__device__ __forceinline__ float cap_derivative(float capped) {
  return __saturatef(fmaf(-capped, capped, 1));
}

// S becomes P. With a soft cap, `slopes` take on its derivative.
__device__ __forceinline__ void exponentiate(Scores& scores, Scores& slopes, float base2_scale,
                                             u32 lse_address) {
  for_each_element(lse_address, [&](int i, float lse) TILEHOUND_INLINE {
    if constexpr (Config::softcap) slopes[i] *= cap_derivative(scores[i]);
    scores[i] = ptx::exp2(fmaf(scores[i], base2_scale, -lse));
  });
}

template <class Element>
__device__ __forceinline__ void round_scores(RoundedScores& rounded, Element element) {
#pragma unroll
  for (int i = 0; i < kTileQueries / 2; i += 2)
    rounded[i / 8][i / 2 % 4] = ptx::narrow_pair<kType>(element(i), element(i + 1));
}

// Into a buffer of dS, where the queries run along the slabs' rows.
__device__ __forceinline__ void share(const RoundedScores& ds, u32 ds_offset, int row) {
  const u32 first = shared_address(ds_offset + row * kSlabRowBytes) + matrices_offset(fresh_lane_index());
#pragma unroll
  for (int group = 0; group < kTileQueries / 16; ++group)
    ptx::store_matrices<false>(true, (first ^ group % 4 * 32) + group / 4 * kKeySlabBytes, ds[group]);
}

}  // namespace tilehound::relay
