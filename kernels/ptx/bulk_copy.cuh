// TMA without a tensor map (sm_90). Addresses and sizes are multiples of 16 bytes.
#pragma once

#include "ptx/tma.cuh"

namespace tilehound::ptx {

// Counts the bytes on `barrier`. They leave L2 first.
__device__ __forceinline__ void load_bytes_once(u32 destination, const void* source, u32 bytes, u32 barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, "
      "[%3], %4;"
      :
      : "r"(destination), "l"(source), "r"(bytes), "r"(barrier), "l"(evict_first())
      : "memory");
}

}  // namespace tilehound::ptx
