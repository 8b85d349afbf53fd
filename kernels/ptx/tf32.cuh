// Tensor-core products of fp32 values that are rounded to 10 bits of mantissa (sm_80).
#pragma once

#include "common/types.h"

namespace tilehound::ptx {

// To nearest. mma itself would cut the low bits off, which is biased.
__device__ __forceinline__ u32 round_to_tf32(float value) {
  u32 bits;
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
#else
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
#endif
  return bits;
}

// sum[16x8] += A[16x8] @ B[8x8], by a whole warp. With g = lane / 4 and t = lane % 4: a[i] is row
// g + 8 * (i % 2) at K of t + 4 * (i / 2); b0 and b1 are column g at K of t and t + 4; sum i is row
// g + 8 * (i / 2), column 2 * t + i % 2.
__device__ __forceinline__ void mma_tf32(float& sum0, float& sum1, float& sum2, float& sum3,
                                         const u32 (&a)[4], u32 b0, u32 b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sum0), "+f"(sum1), "+f"(sum2), "+f"(sum3)
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

}  // namespace tilehound::ptx
