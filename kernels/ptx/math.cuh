// Single instructions of arithmetic that C++ has no name for.
#pragma once

namespace tilehound::ptx {

// Within 2^-11, relatively.
__device__ __forceinline__ float approximate_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// Unlike fmaxf and fminf, these pass a NaN on.
__device__ __forceinline__ float maximum(float x, float y) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

__device__ __forceinline__ float minimum(float x, float y) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

// The special function unit's. They are good to about 2^-22, and subnormal numbers count as zero.
__device__ __forceinline__ float exp2(float value) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

__device__ __forceinline__ float log2(float value) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

__device__ __forceinline__ float reciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

// Within 2 units in the last place, over the whole range.
__device__ __forceinline__ float divide(float x, float y) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

}  // namespace tilehound::ptx
