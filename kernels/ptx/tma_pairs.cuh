// The loads of tma.cuh for the B of a gated pair, whose map has five dimensions; see GemmMaps.
#pragma once

#include "ptx/tma.cuh"

namespace tilehound::ptx {

// `outer` counts the rows of both halves, and is a multiple of 16.
struct PairCorner : Corner {};

template <Eviction kEviction>
__device__ __forceinline__ void prefetch_box(const TensorMap* map, PairCorner corner) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1,0,0,%2,%3}];" ::"l"(map),
               "r"(corner.inner), "r"(corner.outer >> 4), "r"(corner.batch)
               : "memory");
}

template <Eviction kEviction>
__device__ __forceinline__ void load_box(u32 destination, const TensorMap* map, PairCorner corner,
                                         u32 barrier) {
  if constexpr (kEviction == Eviction::kNormal) {
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes "
        "[%0], [%1, {%2,0,0,%3,%4}], [%5];" ::"r"(destination),
        "l"(map), "r"(corner.inner), "r"(corner.outer >> 4), "r"(corner.batch), "r"(barrier)
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
        "[%0], [%1, {%2,0,0,%3,%4}], [%5], %6;" ::"r"(destination),
        "l"(map), "r"(corner.inner), "r"(corner.outer >> 4), "r"(corner.batch), "r"(barrier),
        "l"(evict_first())
        : "memory");
  }
}

template <Eviction kEviction>
__device__ __forceinline__ void multicast_box(u32 destination, const TensorMap* map, PairCorner corner,
                                              u32 barrier, u16 ranks) {
  if constexpr (kEviction == Eviction::kNormal) {
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
        "[%0], [%1, {%2,0,0,%3,%4}], [%5], %6;" ::"r"(destination),
        "l"(map), "r"(corner.inner), "r"(corner.outer >> 4), "r"(corner.batch), "r"(barrier), "h"(ranks)
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
        ".L2::cache_hint [%0], [%1, {%2,0,0,%3,%4}], [%5], %6, %7;" ::"r"(destination),
        "l"(map), "r"(corner.inner), "r"(corner.outer >> 4), "r"(corner.batch), "r"(barrier), "h"(ranks),
        "l"(evict_first())
        : "memory");
  }
}

}  // namespace tilehound::ptx
