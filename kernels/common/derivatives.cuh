// The derivatives of activations. Each is the sum of two terms, which cancel at its one root. Its error is a
// few units in the output's last place of the larger term, or 2^-40 if that is more.
#pragma once

#include "common/types.h"
#include "ptx/math.cuh"

namespace tilehound::common {

template <Dtype kOut>
struct Derivatives {
  static __device__ __forceinline__ float silu(float x) { return of_times_sigmoid(x, x); }

  static __device__ __forceinline__ float gelu_tanh(float x) {
    const float square = fminf(x * x, 1e4F);
    return of_times_sigmoid(x * fmaf(square, 0.0713548163F, 1.59576912F),
                            x * fmaf(square, 3 * 0.0713548163F, 1.59576912F));
  }

  // Phi(x) + x * phi(x). For 16 bits, Phi(-a) * exp(a^2 / 2) is a minimax polynomial in 1 / (1 + a / 4),
  // within 2^-15.
  static __device__ __forceinline__ float gelu(float x) {
    const float bell = exp_of(-0.5F * x * x);
    if constexpr (kOut == Dtype::kF32) return fmaf(0.39894228F * x, bell, normcdff(x));
    const float a = fabsf(x);
    const float t = ptx::reciprocal(fmaf(a, 0.25F, 1));
    const float ratio =
        t *
        fmaf(fmaf(fmaf(fmaf(0.24586132F, t, -0.11425497F), t, 0.18940596F), t, 0.07722545F), t, 0.10177402F);
    const float of_negative = bell * fmaf(-0.39894228F, a, ratio);
    return x < 0 ? of_negative : 1 - of_negative;
  }

 private:
  static __device__ __forceinline__ float exp_of(float x) {
    return kOut == Dtype::kF32 ? expf(x) : ptx::exp2(1.44269504F * x);
  }

  // Of x * sigmoid(u), where `stretch` is x * du/dx. That of -x is 1 less it.
  static __device__ __forceinline__ float of_times_sigmoid(float u, float stretch) {
    const float e = exp_of(-fabsf(u));
    const float upper = ptx::reciprocal(1 + e);
    const float of_negative = e * upper * fmaf(-fabsf(stretch), upper, 1);
    return u < 0 ? of_negative : 1 - of_negative;
  }
};

}  // namespace tilehound::common
