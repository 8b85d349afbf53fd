// Arithmetic on two 16-bit elements in one register.
#pragma once

#include "common/types.h"

namespace tilehound::ptx {

// a * b + c, rounded once.
template <Dtype kType>
__device__ __forceinline__ u32 fma_pair(u32 a, u32 b, u32 c) {
  if constexpr (kType == Dtype::kBf16) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  } else {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  }
  return a;
}

}  // namespace tilehound::ptx
