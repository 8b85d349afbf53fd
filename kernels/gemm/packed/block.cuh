// The constants of this config, and where a job's operands lie.
#pragma once

#include "common/stage_ring.cuh"
#include "gemm/groups.cuh"
#include "gemm/packed/plan.h"

namespace tilehound::packed {

using common::shared_address;

constexpr Plan kPlan(Config{}, Config::kind);
constexpr Layout kLayout = kPlan.layout;
constexpr GemmLaunch kLaunch = kPlan.launch;
constexpr Format kFormat = Config::kind.format;
constexpr Dtype kType = Config::kind.in;
constexpr int kHalves = kPlan.halves;
constexpr int kTokenGroups = kPlan.token_groups;

using Tiles = Scheduler<kLaunch>;
using Jobs = JobWalk<kLaunch>;
using Ring = common::StageRing<Config::stages, kPlan.stage_bytes, kPlan.barrier_offset, 1>;

constexpr int kReductionBarrierOffset = kPlan.barrier_offset + 16 * Config::stages;
constexpr int kUnreadOffset = kReductionBarrierOffset + 8;

enum NamedBarrier { kProducersSetUp, kConsumersSetUp, kSumsShared };

__device__ __forceinline__ int lane_index() { return threadIdx.x % 32; }

// A consumer warp's share of a tile: Config::strips slots, and every Config::slices-th tile of their K.
struct Share {
  int first_slot;
  int slice;

  __device__ explicit Share(u32 warp)
      : first_slot(warp % kPlan.slice_warps * Config::strips), slice(warp / kPlan.slice_warps) {}
};

// Warp w has row i of the instruction's tile in row 2 * (i % 8) + i / 8 of its strip, and column j in token
// j.
struct Sums {
  float values[Config::strips][4 * kTokenGroups] = {};

  __device__ __forceinline__ float4 fragment(int strip, int group) const {
    const float* first = &values[strip][4 * group];
    return make_float4(first[0], first[1], first[2], first[3]);
  }
};

// A job's part of the weight.
class Strips {
 public:
  __device__ __forceinline__ Strips(const GemmParams& params, const Job& job)
      : params_(params),
        first_(static_cast<const char*>(params.b) + job.batch * params.stride_b +
               u32(job.n) / (kHalves * kStripRows) * params.ldb),
        slots_(min(kPlan.slots, int(ceil_div<u32>(params.n - job.n, kStripRows)))) {}

  // Those that lie within the weight. Likewise a step's tiles, of which there are none past K.
  __device__ int slots() const { return slots_; }
  __device__ int tiles(int step) const {
    return min(kPlan.stage_tiles, int(ceil_div<u32>(params_.k, kLayout.depth)) - step * kPlan.stage_tiles);
  }

  __device__ __forceinline__ const char* address(u32 slot, u32 step) const {
    return first_ + slot / kHalves * params_.ldb + slot % kHalves * params_.packed_up_distance() +
           u64{step} * kPlan.slot_bytes;
  }

 private:
  const GemmParams& params_;
  const char* first_;
  int slots_;
};

}  // namespace tilehound::packed
