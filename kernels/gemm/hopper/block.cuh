// The constants of this config, and a thread's place in its block.
#pragma once

#include "gemm/groups.cuh"
#include "gemm/hopper/plan.h"
#include "ptx/tma.cuh"

namespace tilehound::hopper {

constexpr Plan kPlan(Config{}, Config::kind);
constexpr GemmLaunch kLaunch = kPlan.launch;
using Tiles = Scheduler<kLaunch>;
using Jobs = JobWalk<kLaunch, Config::trim>;
using Maps = GemmMapsWith<kPlan.c_source == kCStaged>;

constexpr bool kMulticasts = Config::cluster_m * Config::cluster_n > 1;
constexpr bool kSplits = Config::split_k > 1;
constexpr int kConsumerWarps = kPlan.consumer_warps;
constexpr int kTileWarps = kPlan.tile_warps;
constexpr int kConsumerRows = kPlan.row_blocks * kWgmmaRows;

// Named barriers. An id that is not a constant would claim all 16 of the block.
enum Barrier { kConsumersSetUp, kProducerSetUp, kChunkFilled, kTurn = kChunkFilled + Config::consumers };

constexpr ptx::Eviction eviction_of(Evict matrix) {
  return (Config::evict & matrix) != 0 ? ptx::Eviction::kFirst : ptx::Eviction::kNormal;
}

// Swizzle patterns repeat every 1024 bytes.
extern __shared__ __align__(1024) char shared_memory[];

__device__ __forceinline__ u32 shared_address(int offset) {
  return static_cast<u32>(__cvta_generic_to_shared(shared_memory)) + offset;
}

__device__ __forceinline__ int lane_index() { return threadIdx.x % 32; }

// The shuffle shows the compiler that the result is the same across the warp.
__device__ __forceinline__ int warp_index() { return __shfl_sync(~0U, threadIdx.x / 32, 0); }

}  // namespace tilehound::hopper
