// Barriers among some warps of a block, whose id is known only at run time. Such an id claims all 16.
#pragma once

namespace tilehound::ptx {

// Returns once kThreads threads have called this or signal_group.
template <int kThreads>
__device__ __forceinline__ void wait_in_group(int id) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "n"(kThreads) : "memory");
}

template <int kThreads>
__device__ __forceinline__ void signal_group(int id) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "n"(kThreads) : "memory");
}

}  // namespace tilehound::ptx
