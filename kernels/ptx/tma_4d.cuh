// The copies of tma.cuh for tensors of four dimensions. A corner's x is the innermost coordinate.
#pragma once

#include "ptx/tma.cuh"

namespace tilehound::ptx {

__device__ __forceinline__ void prefetch_box_4d(const TensorMap* map, int4 corner) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1,%2,%3,%4}];" ::"l"(map), "r"(corner.x),
               "r"(corner.y), "r"(corner.z), "r"(corner.w)
               : "memory");
}

__device__ __forceinline__ void load_box_4d(u32 destination, const TensorMap* map, int4 corner, u32 barrier,
                                            u64 policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {%2,%3,%4,%5}], [%6], %7;" ::"r"(destination),
      "l"(map), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(corner.w), "r"(barrier), "l"(policy)
      : "memory");
}

__device__ __forceinline__ void multicast_box_4d(u32 destination, const TensorMap* map, int4 corner,
                                                 u32 barrier, u16 ranks, u64 policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      ".L2::cache_hint [%0], [%1, {%2,%3,%4,%5}], [%6], %7, %8;" ::"r"(destination),
      "l"(map), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(corner.w), "r"(barrier), "h"(ranks),
      "l"(policy)
      : "memory");
}

__device__ __forceinline__ void store_box_4d(const TensorMap* map, int4 corner, u32 source, u64 policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%1,%2,%3,%4}], [%5], %6;" ::
          "l"(map),
      "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(corner.w), "r"(source), "l"(policy)
      : "memory");
}

}  // namespace tilehound::ptx
