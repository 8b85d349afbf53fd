// The checks' own quantisation of an A with dynamic scales. It shares no arithmetic with any family.
#pragma once

#include "check/elements.cuh"
#include "check/gemm.h"

namespace tilehound::check {

// To nearest even, with 3 bits of fraction and a least exponent of -6.
__device__ inline float rounded_to_e4m3(float value) {
  const float step = ldexpf(1, max(ilogbf(value), -6) - 3);
  return rintf(value / step) * step;
}

// Writes A's scales, and each row in FP8 over its own first half. A warp takes a row.
extern "C" __global__ void quantise_in_place(DenseGemm gemm) {
  constexpr int kOwn = kScaleBlock / 32;
  for (u64 row = thread_index() / 32; row < u64{1} * gemm.matrices() * gemm.m; row += thread_count() / 32) {
    u16* const elements = static_cast<u16*>(const_cast<void*>(gemm.a)) + row * gemm.k;
    for (int k = threadIdx.x % 32 * kOwn; k < gemm.k; k += kScaleBlock) {
      float values[kOwn];
      float largest = 1e-20F;
      for (int i = 0; i < kOwn; ++i) {
        values[i] = load(gemm.kind.out, elements, k + i);
        largest = fmaxf(largest, fabsf(values[i]));
      }
      for (int other = 1; other < 32; other *= 2)
        largest = fmaxf(largest, __shfl_xor_sync(~0U, largest, other));
      for (int i = 0; i < kOwn; ++i)
        store(Dtype::kE4m3, elements, k + i, rounded_to_e4m3(values[i] * (448 / largest)));
      const_cast<float*>(gemm.a_scales.data)[gemm.scale_index(true, row / gemm.m, row % gemm.m, k)] =
          largest / 448;
    }
  }
}

}  // namespace tilehound::check
