// Shared memory by 32-bit address: a block's own, and that of its peers in a cluster (sm_90).
#pragma once

#include "common/types.h"

namespace tilehound::ptx {

// The same place in the block of the cluster that has this rank.
__device__ __forceinline__ u32 peer_address(u32 address, u32 rank) {
  u32 mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

// Writes to a peer, and counts 16 bytes on that peer's barrier.
__device__ __forceinline__ void send_to_peer(u32 address, float4 value, u32 barrier) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1,%2,%3,%4}, [%5];"
               :
               : "r"(address), "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w), "r"(barrier)
               : "memory");
}

__device__ __forceinline__ float4 load_shared(u32 address) {
  float4 value;
  asm volatile("ld.shared.v4.f32 {%0,%1,%2,%3}, [%4];"
               : "=f"(value.x), "=f"(value.y), "=f"(value.z), "=f"(value.w)
               : "r"(address));
  return value;
}

__device__ __forceinline__ float2 load_shared_pair(u32 address) {
  float2 value;
  asm volatile("ld.shared.v2.f32 {%0,%1}, [%2];" : "=f"(value.x), "=f"(value.y) : "r"(address));
  return value;
}

__device__ __forceinline__ float load_shared_float(u32 address) {
  float value;
  asm volatile("ld.shared.f32 %0, [%1];" : "=f"(value) : "r"(address));
  return value;
}

// If `enabled`, a warp stores four 8x8 matrices of 16-bit elements. Lane 8i+j gives the address of row j of
// matrix i.
template <bool kTransposed>
__device__ __forceinline__ void store_matrices(bool enabled, u32 address, const u32 (&matrices)[4]) {
  if constexpr (kTransposed) {
    asm volatile(
        "{.reg .pred p; setp.ne.b32 p, %0, 0; @p stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%1], "
        "{%2,%3,%4,%5};}" ::"r"(int{enabled}),
        "r"(address), "r"(matrices[0]), "r"(matrices[1]), "r"(matrices[2]), "r"(matrices[3])
        : "memory");
  } else {
    asm volatile(
        "{.reg .pred p; setp.ne.b32 p, %0, 0; @p stmatrix.sync.aligned.m8n8.x4.shared.b16 [%1], "
        "{%2,%3,%4,%5};}" ::"r"(int{enabled}),
        "r"(address), "r"(matrices[0]), "r"(matrices[1]), "r"(matrices[2]), "r"(matrices[3])
        : "memory");
  }
}

// Lets TMA and wgmma see this thread's earlier writes to shared memory.
__device__ __forceinline__ void fence_for_async_reads() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

}  // namespace tilehound::ptx
