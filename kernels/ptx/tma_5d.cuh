// The copies of tma.cuh for tensors of five dimensions.
#pragma once

#include "ptx/tma.cuh"

namespace tilehound::ptx {

struct Corner5d {
  int x, y, z, w, v;  // From the innermost on.
};

__device__ __forceinline__ void prefetch_box_5d(const TensorMap* map, Corner5d corner) {
  asm volatile(
      "cp.async.bulk.prefetch.tensor.5d.L2.global "
      "[%0, {%1,%2,%3,%4,%5}];" ::"l"(map),
      "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(corner.w), "r"(corner.v)
      : "memory");
}

template <Eviction kEviction>
__device__ __forceinline__ void load_box_5d(u32 destination, const TensorMap* map, Corner5d corner,
                                            u32 barrier) {
  if constexpr (kEviction == Eviction::kNormal) {
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes "
        "[%0], [%1, {%2,%3,%4,%5,%6}], [%7];" ::"r"(destination),
        "l"(map), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(corner.w), "r"(corner.v), "r"(barrier)
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
        "[%0], [%1, {%2,%3,%4,%5,%6}], [%7], %8;" ::"r"(destination),
        "l"(map), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(corner.w), "r"(corner.v), "r"(barrier),
        "l"(evict_first())
        : "memory");
  }
}

template <Eviction kEviction>
__device__ __forceinline__ void multicast_box_5d(u32 destination, const TensorMap* map, Corner5d corner,
                                                 u32 barrier, u16 ranks) {
  if constexpr (kEviction == Eviction::kNormal) {
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
        "[%0], [%1, {%2,%3,%4,%5,%6}], [%7], %8;" ::"r"(destination),
        "l"(map), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(corner.w), "r"(corner.v), "r"(barrier),
        "h"(ranks)
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::"
        "cache_hint "
        "[%0], [%1, {%2,%3,%4,%5,%6}], [%7], %8, %9;" ::"r"(destination),
        "l"(map), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(corner.w), "r"(corner.v), "r"(barrier),
        "h"(ranks), "l"(evict_first())
        : "memory");
  }
}

template <Eviction kEviction>
__device__ __forceinline__ void store_box_5d(const TensorMap* map, Corner5d corner, u32 source) {
  if constexpr (kEviction == Eviction::kNormal) {
    asm volatile(
        "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group "
        "[%0, {%1,%2,%3,%4,%5}], [%6];" ::"l"(map),
        "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(corner.w), "r"(corner.v), "r"(source)
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group.L2::cache_hint "
        "[%0, {%1,%2,%3,%4,%5}], [%6], %7;" ::"l"(map),
        "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(corner.w), "r"(corner.v), "r"(source),
        "l"(evict_first())
        : "memory");
  }
}

}  // namespace tilehound::ptx
