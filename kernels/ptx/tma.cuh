// The tensor memory accelerator (sm_90): one thread moves a whole box between global and shared memory.
#pragma once

#include "gemm/launch.h"

namespace tilehound::ptx {

struct Corner {
  int inner;
  int outer;
  int batch;
};

template <bool kEvictFirst>
__device__ __forceinline__ u64 l2_policy() {
  u64 policy;
  if constexpr (kEvictFirst) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  }
  return policy;
}

__device__ __forceinline__ void prefetch_map(const TensorMap* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

// Into L2 only. L2 is coherent, so this is safe even while another kernel still writes the box.
__device__ __forceinline__ void prefetch_box(const TensorMap* map, Corner corner, u64 policy) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global.L2::cache_hint [%0, {%1,%2,%3}], %4;" ::"l"(map),
               "r"(corner.inner), "r"(corner.outer), "r"(corner.batch), "l"(policy)
               : "memory");
}

// Counts the box's bytes on `barrier`. Elements outside the matrix read as zero, and count too.
__device__ __forceinline__ void load_box(u32 destination, const TensorMap* map, Corner corner, u32 barrier,
                                         u64 policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {%2,%3,%4}], [%5], %6;" ::"r"(destination),
      "l"(map), "r"(corner.inner), "r"(corner.outer), "r"(corner.batch), "r"(barrier), "l"(policy)
      : "memory");
}

// As load_box, into every block whose rank has a bit in `ranks`, at the same addresses.
__device__ __forceinline__ void multicast_box(u32 destination, const TensorMap* map, Corner corner,
                                              u32 barrier, u16 ranks, u64 policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      ".L2::cache_hint [%0], [%1, {%2,%3,%4}], [%5], %6, %7;" ::"r"(destination),
      "l"(map), "r"(corner.inner), "r"(corner.outer), "r"(corner.batch), "r"(barrier), "h"(ranks), "l"(policy)
      : "memory");
}

// Elements outside the matrix are dropped.
__device__ __forceinline__ void store_box(const TensorMap* map, Corner corner, u32 source, u64 policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%1,%2,%3}], [%4], %5;" ::
          "l"(map),
      "r"(corner.inner), "r"(corner.outer), "r"(corner.batch), "r"(source), "l"(policy)
      : "memory");
}

__device__ __forceinline__ void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Returns once this thread's committed stores have read their shared memory.
__device__ __forceinline__ void wait_for_store_reads() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

}  // namespace tilehound::ptx
