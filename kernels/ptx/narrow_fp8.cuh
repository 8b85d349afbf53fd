// From fp32 to FP8 (sm_89).
#pragma once

#include "common/types.h"

namespace tilehound::ptx {

// To the nearest e4m3 numbers, and no further than the largest. `a` takes the lowest address.
__device__ __forceinline__ u32 narrow_e4m3(float a, float b, float c, float d) {
  u32 bytes;
  asm("{.reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, "
      "%3; "
      "mov.b32 %0, {low, high};}"
      : "=r"(bytes)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return bytes;
}

}  // namespace tilehound::ptx
