// Activations that are within a few units in the last place of the output, over its whole range. None is
// computed as 1 + tanh or 1 + erf, which cancel to nothing for negative arguments.
#pragma once

#include "common/types.h"
#include "ptx/math.cuh"

namespace tilehound::common {

// For the 16-bit types. The special function unit bounds an epilogue, so SiLU and GELU use it only once.
template <Dtype kOut>
struct Activations {
  static __device__ __forceinline__ float exp(float x) { return __expf(x); }
  static __device__ __forceinline__ float silu(float x) { return times_sigmoid(x, -kLog2E); }

  // Scaled by 2^-24, the denominator stays finite down to subnormal results.
  static __device__ __forceinline__ float sigmoid(float x) {
    return 0x1p-24F * ptx::reciprocal(0x1p-24F + ptx::exp2(fmaf(x, -kLog2E, -24.0F)));
  }

  static __device__ __forceinline__ float gelu_tanh(float x) {
    return times_sigmoid(x, fmaf(x * x, -0.0713548163F * kLog2E, -1.59576912F * kLog2E));
  }

  // relu(x) - |x| * Phi(-|x|). log2(Phi(-a)) is a minimax polynomial, which keeps Phi within 2^-11 up to a =
  // 4 and 2^-9 from there on. It is taken of a / 4096, so that a subnormal Phi is not flushed to zero.
  static __device__ __forceinline__ float gelu(float x) {
    constexpr float kCoefficients[] = {-3.61227734e-7F * 0x1p84F, 1.98766924e-5F * 0x1p72F,
                                       -4.57520802e-4F * 0x1p60F, 5.81328252e-3F * 0x1p48F,
                                       -0.0460248062F * 0x1p36F,  -0.469628242F * 0x1p24F,
                                       -1.14534817F * 0x1p12F,    -1.00050863F + 12};
    const float a = __saturatef(fabsf(x) * 0x1p-12F);
    float exponent = kCoefficients[0];
#pragma unroll
    for (int i = 1; i < 8; ++i) exponent = fmaf(exponent, a, kCoefficients[i]);
    return fmaf(-a, ptx::exp2(exponent), ptx::maximum(x, 0.0F));
  }

 private:
  static constexpr float kLog2E = 1.44269504F;

  // x / (1 + 2^(x * slope)), for a negative slope. With e = 2^(|x| * slope), the sigmoid is e / (1 + e), or 1
  // less that. A minimax polynomial has the reciprocal within 0.6 units in the last place. bf16 needs a
  // subnormal e too, so its e is 2^24 times too large.
  static __device__ __forceinline__ float times_sigmoid(float x, float slope) {
    constexpr bool kScaled = kOut == Dtype::kBf16;
    const float e = ptx::exp2(kScaled ? fmaf(fabsf(x), slope, 24.0F) : fabsf(x) * slope);
    const float reciprocal =
        kScaled ? fmaf(fmaf(fmaf(-0.237088816F * 0x1p-96F, e, 0.692505282F * 0x1p-72F), e,
                            -0.956498084F * 0x1p-48F),
                       e, 0x1p-24F)
                : fmaf(fmaf(fmaf(fmaf(0.160438688F, e, -0.55147378F), e, 0.880015526F), e, -0.988803095F), e,
                       1.0F);
    const float is_positive = __saturatef(x * __uint_as_float(0x7f800000));  // Needs no predicate register.
    return x * fabsf(fmaf(-e, reciprocal, is_positive));
  }
};

template <>
struct Activations<Dtype::kF32> {
  static __device__ __forceinline__ float exp(float x) { return expf(x); }
  static __device__ __forceinline__ float sigmoid(float x) { return times_sigmoid(1.0F, x); }
  static __device__ __forceinline__ float silu(float x) { return times_sigmoid(x, x); }

  // Phi is subnormal before the product is. There, x * Phi(x) is minus the density times an asymptotic
  // series.
  static __device__ __forceinline__ float gelu(float x) {
    if (!(x < -12.5F && x > -15.0F)) return x * normcdff(x);
    const float square = x * x;
    const float t = ptx::reciprocal(square);
    const float series = fmaf(fmaf(fmaf(fmaf(105.0F, t, -15.0F), t, 3.0F), t, -1.0F), t, 1.0F);
    const float half = expf(-0.25F * square);
    return -0.39894228F * fmaf(-0.5F, fmaf(x, x, -square), series) * half * half;
  }

  // In the far tail the result is as sensitive to the cubic as an exponential, so its rounding is made up
  // for.
  static __device__ __forceinline__ float gelu_tanh(float x) {
    const double bounded = fminf(fmaxf(x, -16.0F), 16.0F);
    const double cubic = bounded * fma(bounded * bounded, 0.07135481627260025, 1.5957691216057308);
    const auto rounded = static_cast<float>(cubic);
    const float value = times_sigmoid(x, rounded);
    return x < -1 ? fmaf(value, static_cast<float>(cubic - rounded), value) : value;
  }

 private:
  // The exponential is taken in two halves, since the whole is subnormal before the product is.
  static __device__ __forceinline__ float times_sigmoid(float factor, float x) {
    const float half = expf(-0.5F * fabsf(x));
    return ptx::divide(x < 0 ? factor * half * half : factor, fmaf(half, half, 1.0F));
  }
};

}  // namespace tilehound::common
