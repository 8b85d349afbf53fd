// Copies from global to shared memory that a thread starts long before it needs the data, by cp.async (sm_80)
// or through registers. Shared memory goes by 32-bit address.
#pragma once

#include "common/types.h"

namespace tilehound::ptx {

// Starts to fill kBytes (4, 8 or 16) of shared memory: `bytes` from `source`, and then zeros. Nothing more
// of `source` is read. Both addresses are aligned to kBytes.
template <int kBytes>
__device__ __forceinline__ void copy_async(u32 target, const void* source, int bytes) {
  if constexpr (kBytes == 16) {  // Only this size may bypass L1.
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
                 :
                 : "r"(target), "l"(source), "r"(bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %2, %3;"
                 :
                 : "r"(target), "l"(source), "n"(kBytes), "r"(bytes)
                 : "memory");
  }
}

// The same for all kBytes or none, which takes fewer instructions than a count that varies.
template <int kBytes>
__device__ __forceinline__ void copy_async_if(bool wanted, u32 target, const void* source) {
  if constexpr (kBytes == 16) {
    asm volatile(
        "{ .reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global.L2::128B [%0], [%1], 16, p; }"
        :
        : "r"(target), "l"(source), "r"(u32{wanted})
        : "memory");
  } else {
    asm volatile(
        "{ .reg .pred p; setp.eq.u32 p, %3, 0; cp.async.ca.shared.global.L2::128B [%0], [%1], %2, p; }"
        :
        : "r"(target), "l"(source), "n"(kBytes), "r"(u32{wanted})
        : "memory");
  }
}

// Makes a group, which may be empty, of this thread's copies since the last one.
__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// This thread arrives at the barrier once its copies so far have landed.
__device__ __forceinline__ void arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// Keeps the barrier's present phase from ending before this thread's copies so far have landed.
__device__ __forceinline__ void hold_until_copied(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// Returns once all but the newest kPending of this thread's groups have landed.
template <int kPending>
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" : : "n"(kPending) : "memory");
}

__device__ __forceinline__ void wait_for_all_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

__device__ __forceinline__ void prefetch_into_l1(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address) : "memory");
}

// `wanted ? source[kIndex] : 0`, with no branch. The value has a register of its own, so that the thread need
// not wait for it before its first use.
template <int kIndex>
__device__ __forceinline__ u32 load_u16_if(bool wanted, const u16* source) {
  u32 value = 0;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.L2::128B.u16 %0, [%1 + %3]; }"
               : "+r"(value)
               : "l"(source), "r"(u32{wanted}), "n"(2 * kIndex)
               : "memory");
  return value;
}

__device__ __forceinline__ void store_shared_u32(u32 target, u32 value) {
  asm volatile("st.shared.u32 [%0], %1;" : : "r"(target), "r"(value) : "memory");
}

// Emits nothing. It hides where a pointer came from, so that the compiler walks it from load to load instead
// of keeping each load's address in a pair of registers.
__device__ __forceinline__ void conceal(const u16*& pointer) { asm volatile("" : "+l"(pointer)); }

}  // namespace tilehound::ptx
