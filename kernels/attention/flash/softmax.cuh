// The running softmax of a thread's two rows, in base 2: a weight is 2^(scale * score - level).
//
// The level need not be the row's maximum; it only has to keep the weights in range. So it stays put until a
// weight would pass 2^kHeadroom, and most steps neither exchange maxima between lanes nor rescale the sums.
#pragma once

#include "attention/flash/block.cuh"
#include "ptx/math.cuh"
#include "ptx/wgmma.cuh"

namespace tilehound::flash {

// 2^x within 10^-4 by the adders, for x below 128. It is exactly 0 from -127 down.
__device__ __forceinline__ float polynomial_exp2(float x) {
  // Adding this leaves the integer part in the last bits, with the bias of an exponent.
  constexpr float kNoFraction = 0x1.8p23F + 127;
  x = ptx::maximum(x, -127.0F);
  const float whole = __fadd_rd(x, kNoFraction);
  const float fraction = x - (whole - kNoFraction);
  const float power =
      fmaf(fmaf(fmaf(0.0770683F, fraction, 0.2276436F), fraction, 0.6951171F), fraction, 1.0F);
  return power * __uint_as_float(__float_as_uint(whole) << 23);
}

// What a row's four lanes have together.
template <class Join>
__device__ __forceinline__ float across_row(float value, Join join) {
  value = join(value, __shfl_xor_sync(~0U, value, 1));
  return join(value, __shfl_xor_sync(~0U, value, 2));
}

// The level of a row that has seen no key. It is finite, so that differences of levels are too.
constexpr float kLowestLevel = -0x1p126F;

struct Totals {
  float level[2] = {kLowestLevel, kLowestLevel};
  float weight[2] = {0, 0};  // Of this thread's columns.
};

class Softmax {
  static constexpr int kCount = Config::tile_keys / 2;
  static constexpr float kHeadroom = Config::rescale == kRescaleAlways ? 0 : 8;

 public:
  __device__ const Totals& totals() const { return totals_; }

  __device__ __forceinline__ void pin() {
    ptx::pin(totals_.weight[0]);
    ptx::pin(totals_.weight[1]);
  }

  // Both turn scores into weights. The first step of a job has no sums to rescale.
  __device__ __forceinline__ void start(Scores& scores, float scale) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      totals_.level[row] = fmaxf(row_maximum(scores, row) * scale, kLowestLevel);
      totals_.weight[row] = 0;
    }
    exponentiate(scores, scale);
  }

  __device__ __forceinline__ void update(Scores& scores, float scale) {
    raised_ = Config::rescale == kRescaleAlways ||
              __any_sync(~0U, may_overflow(scores, 0, scale) | may_overflow(scores, 1, scale));
    if (raised_) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        // A row decides for itself, so its result does not depend on what else is in the warp.
        const float old = totals_.level[row];
        const float highest = row_maximum(scores, row) * scale;
        totals_.level[row] = highest - old > kHeadroom ? highest : old;
        factor_[row] = ptx::exp2(old - totals_.level[row]);
        totals_.weight[row] *= factor_[row];
      }
    }
    exponentiate(scores, scale);
  }

  // Brings the sums of earlier steps to the level of the last update.
  __device__ __forceinline__ void rescale(Sums& sums) const {
    if (!raised_) return;
#pragma unroll
    for (int i = 0; i < kPlan.width / 2; ++i) sums[i] *= factor_[row_of(i)];
  }

 private:
  // Two chains, because each maximum has to wait for the one before.
  static __device__ __forceinline__ float own_maximum(const Scores& scores, int row) {
    float even = scores[2 * row];
    float odd = scores[2 * row + 1];
#pragma unroll
    for (int i = 4 + 2 * row; i < kCount; i += 4) {
      even = fmaxf(even, scores[i]);
      odd = fmaxf(odd, scores[i + 1]);
    }
    return fmaxf(even, odd);
  }

  static __device__ __forceinline__ float row_maximum(const Scores& scores, int row) {
    return across_row(own_maximum(scores, row), [](float a, float b) { return fmaxf(a, b); });
  }

  // The larger of the maximum and 0. Positive floats are ordered as their bits are, and integers have a
  // maximum of three.
  static __device__ __forceinline__ float own_bound(const Scores& scores, int row) {
    int bound[2] = {0, 0};
#pragma unroll
    for (int i = 2 * row; i < kCount; i += 4) {
      bound[i / 4 % 2] = max(max(bound[i / 4 % 2], __float_as_int(scores[i])), __float_as_int(scores[i + 1]));
    }
    return __int_as_float(max(bound[0], bound[1]));
  }

  __device__ __forceinline__ bool may_overflow(const Scores& scores, int row, float scale) const {
    const float highest =
        Config::rescale == kRescaleByBound ? own_bound(scores, row) : own_maximum(scores, row);
    return __fmul_rn(highest, scale) - totals_.level[row] > kHeadroom;
  }

  __device__ __forceinline__ void exponentiate(Scores& scores, float scale) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float exponent = fmaf(scores[i], scale, -totals_.level[row_of(i)]);
      const bool by_polynomial = (i + 1) * Config::polynomial / 16 > i * Config::polynomial / 16;
      scores[i] = by_polynomial ? polynomial_exp2(exponent) : ptx::exp2(exponent);
      totals_.weight[row_of(i)] += scores[i];
    }
  }

  Totals totals_;
  float factor_[2] = {1, 1};
  bool raised_ = false;
};

}  // namespace tilehound::flash
