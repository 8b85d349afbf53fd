// The tensor memory accelerator (sm_90): one thread moves a whole box between global and shared memory.
#pragma once

#include "common/types.h"

namespace tilehound::ptx {

struct Corner {
  int inner;
  int outer;
  int batch;
};

// An access that has no need of a hint must go without: even evict_normal keeps the loads of neighbouring SMs
// from being merged on their way to L2.
enum class Eviction { kNormal, kFirst };

__device__ __forceinline__ u64 evict_first() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

__device__ __forceinline__ void prefetch_map(const TensorMap* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

// Into L2 only. L2 is coherent, so these are safe even while another kernel still writes the memory.
__device__ __forceinline__ void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

template <Eviction kEviction>
__device__ __forceinline__ void prefetch_box(const TensorMap* map, Corner corner) {
  if constexpr (kEviction == Eviction::kNormal) {
    asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1,%2,%3}];" ::"l"(map), "r"(corner.inner),
                 "r"(corner.outer), "r"(corner.batch)
                 : "memory");
  } else {
    asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global.L2::cache_hint [%0, {%1,%2,%3}], %4;" ::"l"(map),
                 "r"(corner.inner), "r"(corner.outer), "r"(corner.batch), "l"(evict_first())
                 : "memory");
  }
}

// Counts the box's bytes on `barrier`. Elements outside the matrix read as zero, and count too.
template <Eviction kEviction>
__device__ __forceinline__ void load_box(u32 destination, const TensorMap* map, Corner corner, u32 barrier) {
  if constexpr (kEviction == Eviction::kNormal) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes "
        "[%0], [%1, {%2,%3,%4}], [%5];" ::"r"(destination),
        "l"(map), "r"(corner.inner), "r"(corner.outer), "r"(corner.batch), "r"(barrier)
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
        "[%0], [%1, {%2,%3,%4}], [%5], %6;" ::"r"(destination),
        "l"(map), "r"(corner.inner), "r"(corner.outer), "r"(corner.batch), "r"(barrier), "l"(evict_first())
        : "memory");
  }
}

// As load_box, into every block whose rank has a bit in `ranks`, at the same addresses.
template <Eviction kEviction>
__device__ __forceinline__ void multicast_box(u32 destination, const TensorMap* map, Corner corner,
                                              u32 barrier, u16 ranks) {
  if constexpr (kEviction == Eviction::kNormal) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
        "[%0], [%1, {%2,%3,%4}], [%5], %6;" ::"r"(destination),
        "l"(map), "r"(corner.inner), "r"(corner.outer), "r"(corner.batch), "r"(barrier), "h"(ranks)
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
        ".L2::cache_hint [%0], [%1, {%2,%3,%4}], [%5], %6, %7;" ::"r"(destination),
        "l"(map), "r"(corner.inner), "r"(corner.outer), "r"(corner.batch), "r"(barrier), "h"(ranks),
        "l"(evict_first())
        : "memory");
  }
}

// Elements outside the matrix are dropped.
template <Eviction kEviction>
__device__ __forceinline__ void store_box(const TensorMap* map, Corner corner, u32 source) {
  if constexpr (kEviction == Eviction::kNormal) {
    asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1,%2,%3}], [%4];" ::"l"(map),
                 "r"(corner.inner), "r"(corner.outer), "r"(corner.batch), "r"(source)
                 : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%1,%2,%3}], [%4], %5;" ::
            "l"(map),
        "r"(corner.inner), "r"(corner.outer), "r"(corner.batch), "r"(source), "l"(evict_first())
        : "memory");
  }
}

__device__ __forceinline__ void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Returns once this thread's committed stores have read their shared memory.
__device__ __forceinline__ void wait_for_store_reads() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

}  // namespace tilehound::ptx
