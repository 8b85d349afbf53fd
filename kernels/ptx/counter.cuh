// Global memory that the blocks of a cooperative launch share while they run.
#pragma once

#include "ptx/barrier.cuh"

namespace tilehound::ptx {

// With `release`, it publishes what this thread has written, and what it has synchronised with.
__device__ __forceinline__ void count_up(u32* counter, bool release) {
  if (release) asm volatile("fence.acq_rel.gpu;" ::: "memory");
  asm volatile("red.relaxed.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}

__device__ __forceinline__ void wait_for_count(const u32* counter, u32 count) {
  spin_until([&] {
    u32 seen;
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
    return seen >= count;
  });
}

// These may race with one another, and order nothing.
__device__ __forceinline__ void store_relaxed(u16* place, u16 value) {
  asm volatile("st.relaxed.gpu.global.u16 [%0], %1;" ::"l"(place), "h"(value) : "memory");
}

__device__ __forceinline__ void store_relaxed(u32* place, u32 value) {
  asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(place), "r"(value) : "memory");
}

__device__ __forceinline__ void store_relaxed(uint2* place, uint2 value) {
  asm volatile("st.relaxed.gpu.global.v2.u32 [%0], {%1, %2};" ::"l"(place), "r"(value.x), "r"(value.y)
               : "memory");
}

__device__ __forceinline__ void store_relaxed(uint4* place, uint4 value) {
  asm volatile("st.relaxed.gpu.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(place), "r"(value.x),
               "r"(value.y), "r"(value.z), "r"(value.w)
               : "memory");
}

__device__ __forceinline__ u32 load_relaxed(const u32* place) {
  u32 value;
  asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(place) : "memory");
  return value;
}

__device__ __forceinline__ uint2 load_relaxed(const uint2* place) {
  uint2 value;
  asm volatile("ld.relaxed.gpu.global.v2.u32 {%0, %1}, [%2];"
               : "=r"(value.x), "=r"(value.y)
               : "l"(place)
               : "memory");
  return value;
}

__device__ __forceinline__ uint4 load_relaxed(const uint4* place) {
  uint4 value;
  asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "l"(place)
               : "memory");
  return value;
}

}  // namespace tilehound::ptx
