// Arithmetic on two 16-bit numbers in one register (bf16 needs sm_90), and on their bits. Subnormal numbers
// count, and each result is rounded to nearest even.
#pragma once

#include "common/types.h"

namespace tilehound::ptx {

template <Dtype kType>
__device__ __forceinline__ u32 subtract_pairs(u32 x, u32 y) {
  if constexpr (kType == Dtype::kBf16) {
    asm("sub.rn.bf16x2 %0, %0, %1;" : "+r"(x) : "r"(y));
  } else {
    asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(x) : "r"(y));
  }
  return x;
}

template <Dtype kType>
__device__ __forceinline__ u32 multiply_pairs(u32 x, u32 y) {
  if constexpr (kType == Dtype::kBf16) {
    asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(x) : "r"(y));
  } else {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(x) : "r"(y));
  }
  return x;
}

// x * y + z.
__device__ __forceinline__ u32 fuse_bf16_pairs(u32 x, u32 y, u32 z) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(x) : "r"(y), "r"(z));
  return x;
}

// Of unsigned integers (sm_90).
__device__ __forceinline__ u32 larger_pairs(u32 x, u32 y) {
  asm("max.u16x2 %0, %0, %1;" : "+r"(x) : "r"(y));
  return x;
}

// One half, twice. The arithmetic above takes that as an operand at no cost.
__device__ __forceinline__ u32 both_halves(u32 pair, bool high) {
  if (high) {
    asm("{.reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {high, high};}" : "+r"(pair));
  } else {
    asm("{.reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {low, low};}" : "+r"(pair));
  }
  return pair;
}

// The lower or the upper two bytes of a word, each with its sign extended.
__device__ __forceinline__ u32 widen_bytes(u32 word, bool upper) {
  asm("prmt.b32 %0, %0, 0, %1;" : "+r"(word) : "r"(upper ? 0xb3a2 : 0x9180));
  return word;
}

// (bits & mask) | others. Given two constants, the compiler would take two instructions.
__device__ __forceinline__ u32 mask_and_merge(u32 bits, u32 mask, u32 others) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(bits) : "r"(mask), "r"(others));
  return bits;
}

}  // namespace tilehound::ptx
