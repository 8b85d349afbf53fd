// A thread's place in its block, and the block's shared memory.
#pragma once

#include "common/types.h"

namespace tilehound::common {

// Swizzle patterns repeat every 1024 bytes.
extern __shared__ __align__(1024) char shared_memory[];

__device__ __forceinline__ u32 shared_address(int offset) {
  return static_cast<u32>(__cvta_generic_to_shared(shared_memory)) + offset;
}

// The shuffle shows the compiler that a value is the same across the warp.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(~0U, value, 0); }

__device__ __forceinline__ int warp_index() { return uniform(threadIdx.x / 32); }

}  // namespace tilehound::common
