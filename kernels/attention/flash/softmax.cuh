// The online softmax of a thread's two rows, in base 2: P = 2^(scale * S - offset), where the offset is the
// scaled row max, rounded.
//
// The row max need not be the true one; it only has to keep P in range. So a job's first step sets it, and
// later steps try it as it is. Only if their P adds up to too much do they look for a maximum, rescale O and
// start again. The usual step compares no scores and exchanges nothing.
//
// Once the offset is so large that its rounding alone could put P out of range, the row is "extreme": it
// takes the row max off its scores before it scales them, and looks for a maximum at every step.
#pragma once

#include "attention/flash/pipeline.cuh"
#include "attention/flash/products.cuh"
#include "ptx/math.cuh"

namespace tilehound::flash {

// What a row's four lanes have together.
template <class Join>
__device__ __forceinline__ float across_row(float value, Join join) {
  value = join(value, __shfl_xor_sync(~0U, value, 1));
  return join(value, __shfl_xor_sync(~0U, value, 2));
}

__device__ __forceinline__ float max_across_row(float value) {
  return across_row(value, [](float a, float b) { return fmaxf(a, b); });
}

// A factor of the keys that is not positive gives NaN, since the host cannot refuse it.
__device__ __forceinline__ float softmax_scale(const AttentionParams& params) {
  if (!kFeatures.paged || (kFeatures.softcap && params.softcap != 0)) return params.base2_scale;
  const float factor = params.cache.key_scale();
  return factor > 0 ? fmaxf(params.base2_scale * factor, kLeastScale) : __uint_as_float(~0U);
}

// The cap's own factor is in the softmax's scale.
__device__ __forceinline__ void cap(Scores& scores, const AttentionParams& params) {
  if (params.softcap == 0) return;
  const float scale = params.tanh_scale * (kFeatures.paged ? params.cache.key_scale() : 1);
#pragma unroll
  for (int i = 0; i < kWarpKeys / 2; ++i) scores[i] = ptx::approximate_tanh(scores[i] * scale);
}

// The row max of a row that has seen no key. It is finite, so that it can be taken from itself.
constexpr float kLowestScore = -0x1.fffffep127F;

struct RowStats {
  float max[2] = {kLowestScore, kLowestScore};  // Of the scores as they are, not scaled.
  float sum[2] = {0, 0};                        // Of P, in this thread's columns.
};

__device__ __forceinline__ bool is_extreme(float row_max, float scale) {
  return fabsf(__fmul_rn(row_max, scale)) > 0x1p22F;
}

// What rounding took from the offset, and so left in the exponent of every P.
__device__ __forceinline__ float offset_error(float row_max, float scale) {
  return is_extreme(row_max, scale) ? 0 : fmaf(row_max, scale, -__fmul_rn(row_max, scale));
}

// For O and the row sum, when the row max rises.
__device__ __forceinline__ float rescale_factor(float previous, float next, float scale) {
  return ptx::exp2(fmaf(previous - next, scale, offset_error(next, scale) - offset_error(previous, scale)));
}

// A step is prepared while the previous step's P is still being added to O, and so must leave both alone. It
// is finished after that.
class Softmax {
  static constexpr int kCount = kWarpKeys / 2;
  static constexpr int kLead = Config::lazy ? attention::least(Config::lead, kCount) : 0;
  // No P is larger than a thread's sum of them, so this keeps each well within its type.
  static constexpr float kLargestSum = kProductType == Dtype::kF16 ? 0x1p15F : 0x1p24F;

  struct Offsets {
    float of_row[2];
  };

 public:
  __device__ explicit Softmax(float scale) : scale_(scale) {}

  __device__ const RowStats& stats() const { return stats_; }

  __device__ __forceinline__ void prepare_first(const Scores& scores) {
#pragma unroll
    for (int row = 0; row < 2; ++row) stats_.max[row] = fmaxf(step_max(scores, row), kLowestScore);
  }

  __device__ __forceinline__ void finish_first(Scores& scores, Probabilities& p) {
    exponentiate<0>(scores, centre(scores), p, stats_.sum);
  }

  __device__ __forceinline__ void prepare_next(const Scores& scores) {
    if constexpr (!Config::lazy) {
#pragma unroll
      for (int row = 0; row < 2; ++row) next_max_[row] = fmaxf(step_max(scores, row), stats_.max[row]);
    } else if constexpr (kLead > 0) {
#pragma unroll
      for (int i = 0; i < kLead; i += 2) {
        lead_[i] = exponential(scores, offsets(), i);
        lead_[i + 1] = exponential(scores, offsets(), i + 1);
        count(added_, i, lead_[i] + lead_[i + 1]);
      }
      hold_instruction_order(added_[0] + added_[1]);
    }
  }

  __device__ __forceinline__ void finish_next(Scores& scores, Probabilities& p, Output& output) {
    if constexpr (Config::lazy) exponentiate<kLead>(scores, offsets(), p, added_);
    if (!Config::lazy || __any_sync(~0U, any_extreme_ || fmaxf(added_[0], added_[1]) > kLargestSum)) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        if constexpr (Config::lazy) {
          // A row decides for itself, so its bits do not depend on what else is in the warp.
          const bool looks = max_across_row(added_[row]) > kLargestSum || extreme(row);
          const float found = fmaxf(step_max(scores, row), stats_.max[row]);
          next_max_[row] = looks ? found : stats_.max[row];
        }
        rescale(output, row, next_max_[row]);
      }
      exponentiate<0>(scores, centre(scores), p, added_);
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) stats_.sum[row] += added_[row];
  }

 private:
  __device__ __forceinline__ bool extreme(int row) const {
    return is_extreme(stats_.max[row], scale_) && !is_idle(row);
  }

  __device__ __forceinline__ Offsets offsets() const {
    return {__fmul_rn(stats_.max[0], scale_), __fmul_rn(stats_.max[1], scale_)};
  }

  // Takes the row max off the scores of extreme rows, and returns the offsets that are left.
  __device__ __forceinline__ Offsets centre(Scores& scores) {
    Offsets left = offsets();
    any_extreme_ = __any_sync(~0U, extreme(0) || extreme(1));
    if (!any_extreme_) return left;
#pragma unroll
    for (int i = 0; i < kCount; ++i) scores[i] -= extreme(row_of(i)) ? stats_.max[row_of(i)] : 0;
    return {extreme(0) ? 0 : left.of_row[0], extreme(1) ? 0 : left.of_row[1]};
  }

  // Two chains, because each maximum has to wait for the one before.
  static __device__ __forceinline__ float step_max(const Scores& scores, int row) {
    float even = scores[2 * row];
    float odd = scores[2 * row + 1];
#pragma unroll
    for (int i = 4 + 2 * row; i < kCount; i += 4) {
      even = fmaxf(even, scores[i]);
      odd = fmaxf(odd, scores[i + 1]);
    }
    return max_across_row(fmaxf(even, odd));
  }

  __device__ __forceinline__ void rescale(Output& output, int row, float next) {
    const float factor = rescale_factor(stats_.max[row], next, scale_);
    stats_.max[row] = next;
    stats_.sum[row] *= factor;
#pragma unroll
    for (int i = 0; i < kPlan.width / 2; ++i) {
      if (row_of(i) == row) output[i] *= factor;
    }
  }

  __device__ __forceinline__ float exponential(const Scores& scores, const Offsets& offsets, int i) const {
    return ptx::exp2(fmaf(scores[i], scale_, -offsets.of_row[row_of(i)]));
  }

  static __device__ __forceinline__ void count(float (&added)[2], int i, float pair) {
    added[row_of(i)] = column_of(i) == 0 ? pair : added[row_of(i)] + pair;
  }

  // `added` gets each row's sum of P, in the same order whether or not the first kKnown are known.
  template <int kKnown>
  __device__ __forceinline__ void exponentiate(const Scores& scores, const Offsets& offsets, Probabilities& p,
                                               float (&added)[2]) const {
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      const float low = i < kKnown ? lead_[i] : exponential(scores, offsets, i);
      const float high = i < kKnown ? lead_[i + 1] : exponential(scores, offsets, i + 1);
      if (i >= kKnown) count(added, i, low + high);
      p.set(i / 2, ptx::narrow_pair<kProductType>(low, high));
    }
  }

  float scale_;
  RowStats stats_;
  bool any_extreme_ = false;  // Among the warp's rows.
  float next_max_[2];
  float added_[2];
  float lead_[kLead > 0 ? kLead : 1];
};

}  // namespace tilehound::flash
