// Loads from global memory into registers.
#pragma once

#include "common/types.h"

namespace tilehound::ptx {

// kBytes (2, 4 or 16) into `words`. A miss brings the whole line into L2, for the steps that follow.
template <int kBytes>
__device__ __forceinline__ void load_global(u32* words, const void* source) {
  if constexpr (kBytes == 16) {
    asm volatile("ld.global.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "l"(source)
                 : "memory");
  } else if constexpr (kBytes == 4) {
    asm volatile("ld.global.L2::128B.u32 %0, [%1];" : "=r"(words[0]) : "l"(source) : "memory");
  } else {
    asm volatile("ld.global.L2::128B.u16 %0, [%1];" : "=r"(words[0]) : "l"(source) : "memory");
  }
}

}  // namespace tilehound::ptx
