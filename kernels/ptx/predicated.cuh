// Stores to global memory under a predicate. Given an `if`, the compiler would branch around each.
#pragma once

#include "ptx/convert.cuh"

namespace tilehound::ptx {

template <Dtype kType>
__device__ __forceinline__ void store_element_if(bool wanted, void* address, float value) {
  if constexpr (kType == Dtype::kF32) {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.f32 [%1], %2;}" ::"r"(int{wanted}),
                 "l"(address), "f"(value)
                 : "memory");
  } else {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.b16 [%1], %2;}" ::"r"(int{wanted}),
                 "l"(address), "h"(narrow<kType>(value))
                 : "memory");
  }
}

// The two together must be aligned.
template <Dtype kType>
__device__ __forceinline__ void store_pair_if(bool wanted, void* address, float low, float high) {
  if constexpr (kType == Dtype::kF32) {
    asm volatile(
        "{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v2.f32 [%1], {%2, %3};}" ::"r"(int{wanted}),
        "l"(address), "f"(low), "f"(high)
        : "memory");
  } else {
    store_element_if<Dtype::kF32>(wanted, address, __uint_as_float(narrow_pair<kType>(low, high)));
  }
}

}  // namespace tilehound::ptx
