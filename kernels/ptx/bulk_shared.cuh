// More of TMA without a tensor map (sm_90), for bytes that other blocks read too.
#pragma once

#include "ptx/bulk_copy.cuh"

namespace tilehound::ptx {

// Counts the bytes on `barrier`.
template <Eviction kEviction>
__device__ __forceinline__ void load_span(u32 destination, const void* source, u32 bytes, u32 barrier) {
  if constexpr (kEviction == Eviction::kFirst) return load_bytes_once(destination, source, bytes, barrier);
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               :
               : "r"(destination), "l"(source), "r"(bytes), "r"(barrier)
               : "memory");
}

}  // namespace tilehound::ptx
