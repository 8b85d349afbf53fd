// A counter in global memory, by which the blocks of a cooperative launch wait for one another.
#pragma once

#include "ptx/barrier.cuh"

namespace tilehound::ptx {

// Publishes what this thread has written, and what it has synchronised with.
__device__ __forceinline__ void count_up(u32* counter) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}

__device__ __forceinline__ void wait_for_count(const u32* counter, u32 count) {
  spin_until([&] {
    u32 seen;
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
    return seen >= count;
  });
}

}  // namespace tilehound::ptx
