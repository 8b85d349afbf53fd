// A barrier in another block of the cluster (sm_90).
#pragma once

#include "common/types.h"

namespace tilehound::ptx {

// As arrive_and_expect. `barrier` comes from peer_address.
__device__ __forceinline__ void arrive_and_expect_at_peer(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

}  // namespace tilehound::ptx
