// Barriers within a block and across a cluster (sm_90). Addresses are 32-bit shared-memory addresses.
#pragma once

#include "common/types.h"
#include "ptx/timer.cuh"

namespace tilehound::ptx {

__device__ __forceinline__ void init_barrier(u32 barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// Orders init_barrier before a following block or cluster barrier.
__device__ __forceinline__ void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

__device__ __forceinline__ void arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// `barrier` comes from peer_address.
__device__ __forceinline__ void arrive_at_peer(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Arrives, and keeps the phase open until asynchronous copies have also delivered `bytes`.
__device__ __forceinline__ void arrive_and_expect(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

__device__ __forceinline__ bool try_wait(u32 barrier, u32 parity) {
  u32 done;
  asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
               : "=r"(done)
               : "r"(barrier), "r"(parity)
               : "memory");
  return done;
}

// With TILEHOUND_DEADLINES, a deadlock ends in a store to address 0, which the driver reports as an illegal
// address.
template <class Done>
__device__ __forceinline__ void spin_until(Done done) {
#ifdef TILEHOUND_DEADLINES
  constexpr u64 kDeadlineNs = 3'000'000'000;
  if (done()) return;
  const u64 start = nanoseconds();
  while (!done()) {
    // With the trap instruction in both roles, the assembler would deny the consumers their extra registers.
    if (nanoseconds() - start > kDeadlineNs) asm volatile("st.global.u32 [%0], 0;" ::"l"(u64{0}));
  }
#else
  while (!done()) {
  }
#endif
}

// Returns once the phase with this parity is complete.
__device__ __forceinline__ void wait(u32 barrier, u32 parity) {
  spin_until([&] { return try_wait(barrier, parity); });
}

// A barrier among `kThreads` threads of a block. __syncthreads has id 0.
template <int kId, int kThreads>
__device__ __forceinline__ void sync_group() {
  asm volatile("bar.sync %0, %1;" ::"n"(kId), "n"(kThreads) : "memory");
}

// Counts this thread in such a barrier, and does not wait for it.
template <int kId, int kThreads>
__device__ __forceinline__ void pass_group() {
  asm volatile("bar.arrive %0, %1;" ::"n"(kId), "n"(kThreads) : "memory");
}

// The same two with an id that is known only at run time, which claims all 16 barriers of the block.
template <int kThreads>
__device__ __forceinline__ void sync_group(int id) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "n"(kThreads) : "memory");
}

template <int kThreads>
__device__ __forceinline__ void pass_group(int id) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "n"(kThreads) : "memory");
}

// The two halves of a barrier among all threads of a cluster. Arriving orders no memory access.
__device__ __forceinline__ void cluster_arrive() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}

__device__ __forceinline__ void cluster_wait() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

}  // namespace tilehound::ptx
