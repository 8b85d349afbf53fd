// Conversions between fp32 and the 16-bit types, which travel as raw bits. All round to nearest even.
#pragma once

#include "common/types.h"

namespace tilehound::ptx {

template <Dtype kType>
__device__ __forceinline__ float widen(u16 bits) {
  if constexpr (kType == Dtype::kBf16) return __uint_as_float(u32{bits} << 16);
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// Four e4m3 numbers as f16, which holds them exactly (sm_89).
__device__ __forceinline__ uint2 widen_e4m3(u32 bytes) {
  uint2 halves;
  asm("{.reg .b16 low, high; mov.b32 {low, high}, %2; cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, "
      "high;}"
      : "=r"(halves.x), "=r"(halves.y)
      : "r"(bytes));
  return halves;
}

// `low` takes the lower address.
template <Dtype kType>
__device__ __forceinline__ u32 narrow_pair(float low, float high) {
  u32 bits;
  if constexpr (kType == Dtype::kBf16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  }
  return bits;
}

template <Dtype kType>
__device__ __forceinline__ u16 narrow(float value) {
  return static_cast<u16>(narrow_pair<kType>(value, 0.0F));
}

// Element `index` of an array of kType.
template <Dtype kType>
__device__ __forceinline__ float load_element(const void* array, i64 index) {
  if constexpr (kType == Dtype::kF32) {
    return static_cast<const float*>(array)[index];
  } else {
    return widen<kType>(static_cast<const u16*>(array)[index]);
  }
}

// The same in two halves. A thread waits for a load only where it first computes with the value.
template <Dtype kType>
__device__ __forceinline__ u32 load_bits(const void* array, i64 index) {
  return kType == Dtype::kF32 ? static_cast<const u32*>(array)[index] : static_cast<const u16*>(array)[index];
}

template <Dtype kType>
__device__ __forceinline__ float from_bits(u32 bits) {
  return kType == Dtype::kF32 ? __uint_as_float(bits) : widen<kType>(bits);
}

template <Dtype kType>
__device__ __forceinline__ void store_element(void* array, i64 index, float value) {
  if constexpr (kType == Dtype::kF32) {
    static_cast<float*>(array)[index] = value;
  } else {
    static_cast<u16*>(array)[index] = narrow<kType>(value);
  }
}

// Elements `index` and `index + 1`, which together must be aligned.
template <Dtype kType>
__device__ __forceinline__ void store_pair(void* array, i64 index, float low, float high) {
  if constexpr (kType == Dtype::kF32) {
    *reinterpret_cast<float2*>(static_cast<float*>(array) + index) = make_float2(low, high);
  } else {
    *reinterpret_cast<u32*>(static_cast<u16*>(array) + index) = narrow_pair<kType>(low, high);
  }
}

}  // namespace tilehound::ptx
