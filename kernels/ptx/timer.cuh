#pragma once

#include "common/types.h"

namespace tilehound::ptx {

// The same on every SM, and independent of the clock rate. Some GPUs advance it only once a microsecond.
__device__ __forceinline__ u64 nanoseconds() {
  u64 time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time)::"memory");
  return time;
}

}  // namespace tilehound::ptx
