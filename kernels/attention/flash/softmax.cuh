// The running softmax of a thread's two rows, in base 2: a weight is 2^(scale * score - level).
//
// The level need not be the row's maximum; it only has to keep the weights in range. So a job's first step
// sets it, and later steps try it as it is. Only if their weights add up to too much do they look for a
// maximum, rescale the sums and start again. The usual step compares no scores and exchanges nothing.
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

__device__ __forceinline__ float highest_across_row(float value) {
  return across_row(value, [](float a, float b) { return fmaxf(a, b); });
}

// The level of a row that has seen no key. It is finite, so that differences of levels are too.
constexpr float kLowestLevel = -0x1p126F;

struct Totals {
  float level[2] = {kLowestLevel, kLowestLevel};
  float weight[2] = {0, 0};  // Of this thread's columns.
};

// A step is prepared while the previous step's weights are still being added to the sums, and so must leave
// both alone. It is finished after that.
class Softmax {
  static constexpr int kCount = Config::tile_keys / 2;
  static constexpr int kLead = Config::lazy ? attention::least(Config::lead, kCount) : 0;
  // No weight is larger than a thread's sum of them, so this keeps each well within its type.
  static constexpr float kMostWeight = kType == Dtype::kF16 ? 0x1p15F : 0x1p24F;

 public:
  __device__ explicit Softmax(float scale) : scale_(scale) {}

  __device__ const Totals& totals() const { return totals_; }

  __device__ __forceinline__ void prepare_first(const Scores& scores) {
#pragma unroll
    for (int row = 0; row < 2; ++row) totals_.level[row] = fmaxf(highest(scores, row), kLowestLevel);
  }

  __device__ __forceinline__ void finish_first(const Scores& scores, Weights& weights) {
    exponentiate<0>(scores, weights, totals_.weight);
  }

  __device__ __forceinline__ void prepare_next(const Scores& scores) {
    if constexpr (!Config::lazy) {
#pragma unroll
      for (int row = 0; row < 2; ++row) highest_[row] = fmaxf(highest(scores, row), totals_.level[row]);
    } else if constexpr (kLead > 0) {
#pragma unroll
      for (int i = 0; i < kLead; i += 2) {
        lead_[i] = weight_of(scores, i);
        lead_[i + 1] = weight_of(scores, i + 1);
        count(added_, i, lead_[i] + lead_[i + 1]);
      }
      hold_instruction_order(added_[0] + added_[1]);
    }
  }

  __device__ __forceinline__ void finish_next(const Scores& scores, Weights& weights, Sums& sums) {
    if constexpr (!Config::lazy) {
#pragma unroll
      for (int row = 0; row < 2; ++row) raise(sums, row, highest_[row]);
    }
    exponentiate<kLead>(scores, weights, added_);
    if (Config::lazy && __any_sync(~0U, fmaxf(added_[0], added_[1]) > kMostWeight)) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        // A row decides for itself, so its level does not depend on what else is in the warp.
        const bool overflows = highest_across_row(added_[row]) > kMostWeight;
        const float level = highest(scores, row);
        raise(sums, row, overflows ? level : totals_.level[row]);
      }
      exponentiate<0>(scores, weights, added_);
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) totals_.weight[row] += added_[row];
  }

 private:
  // The row's largest scaled score. Two chains, because each maximum has to wait for the one before.
  __device__ __forceinline__ float highest(const Scores& scores, int row) const {
    float even = scores[2 * row];
    float odd = scores[2 * row + 1];
#pragma unroll
    for (int i = 4 + 2 * row; i < kCount; i += 4) {
      even = fmaxf(even, scores[i]);
      odd = fmaxf(odd, scores[i + 1]);
    }
    return __fmul_rn(highest_across_row(fmaxf(even, odd)), scale_);
  }

  __device__ __forceinline__ void raise(Sums& sums, int row, float level) {
    const float factor = ptx::exp2(totals_.level[row] - level);
    totals_.level[row] = level;
    totals_.weight[row] *= factor;
#pragma unroll
    for (int i = 0; i < kPlan.width / 2; ++i) {
      if (row_of(i) == row) sums[i] *= factor;
    }
  }

  __device__ __forceinline__ float weight_of(const Scores& scores, int i) const {
    return ptx::exp2(fmaf(scores[i], scale_, -totals_.level[row_of(i)]));
  }

  static __device__ __forceinline__ void count(float (&added)[2], int i, float pair) {
    added[row_of(i)] = column_of(i) == 0 ? pair : added[row_of(i)] + pair;
  }

  // `added` gets each row's sum of the weights, in the same order whether or not the first kKnown are known.
  template <int kKnown>
  __device__ __forceinline__ void exponentiate(const Scores& scores, Weights& weights,
                                               float (&added)[2]) const {
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      const float low = i < kKnown ? lead_[i] : weight_of(scores, i);
      const float high = i < kKnown ? lead_[i + 1] : weight_of(scores, i + 1);
      if (i >= kKnown) count(added, i, low + high);
      weights.set(i / 2, ptx::narrow_pair<kType>(low, high));
    }
  }

  float scale_;
  Totals totals_;
  float highest_[2];
  float added_[2];
  float lead_[kLead > 0 ? kLead : 1];
};

}  // namespace tilehound::flash
