// From 16-bit types to FP8 (sm_89).
#pragma once

#include "common/types.h"

namespace tilehound::ptx {

// Of two pairs, half by half. The signs are meaningless, and a NaN is passed over.
template <Dtype kType>
__device__ __forceinline__ u32 larger_magnitudes(u32 first, u32 second) {
  u32 larger;
  if constexpr (kType == Dtype::kBf16) {
    asm("max.xorsign.abs.bf16x2 %0, %1, %2;" : "=r"(larger) : "r"(first), "r"(second));
  } else {
    asm("max.xorsign.abs.f16x2 %0, %1, %2;" : "=r"(larger) : "r"(first), "r"(second));
  }
  return larger;
}

// To nearest even, and to 448 at most. The first takes the lowest address.
__device__ __forceinline__ u32 narrow_e4m3(const float (&values)[4]) {
  u32 bytes;
  asm("{.reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, "
      "%3; "
      "mov.b32 %0, {low, high};}"
      : "=r"(bytes)
      : "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]));
  return bytes;
}

}  // namespace tilehound::ptx
