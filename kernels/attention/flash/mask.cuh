// Hides keys from queries. Only steps that touch the edge of what a warp sees pay for that.
#pragma once

#include "attention/flash/block.cuh"

namespace tilehound::flash {

class Mask {
 public:
  __device__ __forceinline__ void start(const AttentionParams& params, const Job& job, u32 warp) {
    const int diagonal = job.token + job.shift + warp_token(warp);
    first_clear_ = uniform(diagonal + kPlan.warp_tokens - 1 - params.mask.before);
    last_clear_ = uniform(min(diagonal + params.mask.after + 1, job.key_end) - kWarpKeys);
  }

  // `key` is the warp's first in this step.
  __device__ __forceinline__ void apply(Scores& scores, int key, const AttentionParams& params,
                                        const Job& job, u32 warp) const {
    if (key >= first_clear_ && key <= last_clear_) return;
    // From here on, keys are counted from the thread's first column.
    const int origin = key + 2 * (lane_index() % 4);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int diagonal = job.token + job.shift + warp_token(warp) + own_row(row) / Config::pack;
      const int end = min(diagonal + params.mask.after + 1, job.key_end) - origin;
      hide(scores, row, [&](int column) { return column >= end; });
    }
    if (key >= first_clear_) return;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int begin = first_clear_ - (kPlan.warp_tokens - 1) + own_row(row) / Config::pack - origin;
      hide(scores, row, [&](int column) { return column < begin; });
    }
  }

 private:
  static constexpr u32 kMinusInfinity = 0xff800000;

  template <class Hidden>
  static __device__ __forceinline__ void hide(Scores& scores, int row, Hidden hidden) {
#pragma unroll
    for (int i = 0; i < kWarpKeys / 2; ++i) {
      if (row_of(i) == row && hidden(column_of(i))) scores[i] = __uint_as_float(kMinusInfinity);
    }
  }

  // Steps that start at these keys, or between them, hide nothing from this warp.
  int first_clear_ = 0;
  int last_clear_ = 0;
};

}  // namespace tilehound::flash
