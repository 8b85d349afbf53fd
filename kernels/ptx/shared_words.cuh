// 32-bit words of a block's own shared memory, by 32-bit address.
#pragma once

#include "common/types.h"

namespace tilehound::ptx {

__device__ __forceinline__ u32 load_shared_word(u32 address) {
  u32 word;
  asm volatile("ld.shared.u32 %0, [%1];" : "=r"(word) : "r"(address) : "memory");
  return word;
}

// If `enabled`. kCount is 1, 2 or 4, and the address is aligned to as many words.
template <int kCount>
__device__ __forceinline__ void store_shared_words(bool enabled, u32 address, const u32* words) {
  if constexpr (kCount == 1) {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.shared.u32 [%1], %2;}" ::"r"(int{enabled}),
                 "r"(address), "r"(words[0])
                 : "memory");
  } else if constexpr (kCount == 2) {
    asm volatile(
        "{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.shared.v2.u32 [%1], {%2,%3};}" ::"r"(int{enabled}),
        "r"(address), "r"(words[0]), "r"(words[1])
        : "memory");
  } else {
    asm volatile(
        "{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.shared.v4.u32 [%1], {%2,%3,%4,%5};}" ::"r"(int{enabled}),
        "r"(address), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
        : "memory");
  }
}

}  // namespace tilehound::ptx
