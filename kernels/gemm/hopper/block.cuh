// The constants of this config, and a thread's place in its block.
#pragma once

#include "common/block.cuh"
#include "gemm/groups.cuh"
#include "gemm/hopper/plan.h"
#include "ptx/tma.cuh"

namespace tilehound::hopper {

using common::shared_address;
using common::warp_index;

constexpr Plan kPlan(Config{}, Config::kind);
constexpr GemmLaunch kLaunch = kPlan.launch;
using Tiles = Scheduler<kLaunch>;
using Jobs = JobWalk<kLaunch, Config::trim>;
using Maps = GemmMapsWith<kPlan.c_source == kCStaged>;

constexpr bool kMulticasts = Config::cluster_m * Config::cluster_n > 1;
constexpr bool kSplits = Config::split_k > 1;
constexpr int kSlabs = Config::tile_k / kSlabK;
constexpr int kConsumerWarps = kPlan.consumer_warps;
constexpr int kTileWarps = kPlan.tile_warps;
constexpr int kConsumerRows = kPlan.row_blocks * kWgmmaRows;

// Named barriers. An id that is not a constant would claim all 16 of the block.
enum Barrier { kConsumersSetUp, kProducerSetUp, kChunkFilled, kTurn = kChunkFilled + Config::consumers };

constexpr ptx::Eviction eviction_of(Evict matrix) {
  return (Config::evict & matrix) != 0 ? ptx::Eviction::kFirst : ptx::Eviction::kNormal;
}

__device__ __forceinline__ Sibling sibling_of(const GemmParams& params, const Job& job) {
  return kLaunch.takes_siblings ? params.sibling_at(job.n) : Sibling{0, 0, params.bias};
}

__device__ __forceinline__ int lane_index() { return threadIdx.x % 32; }

}  // namespace tilehound::hopper
