// A cluster whose blocks read one another's shared memory (sm_90).
#pragma once

#include "ptx/shared.cuh"

namespace tilehound::ptx {

// A barrier among all its threads, which also orders their accesses to memory.
__device__ __forceinline__ void sync_cluster() {
  asm volatile("barrier.cluster.arrive.release; barrier.cluster.wait.acquire;" ::: "memory");
}

// What the block of this rank has at the same place.
__device__ __forceinline__ int load_from_peer(const int* own, u32 rank) {
  int value;
  asm volatile("ld.shared::cluster.s32 %0, [%1];"
               : "=r"(value)
               : "r"(peer_address(static_cast<u32>(__cvta_generic_to_shared(own)), rank))
               : "memory");
  return value;
}

}  // namespace tilehound::ptx
