// A block's roles, its shared memory and its barriers.
#pragma once

#include "common/stage_ring.cuh"
#include "weight_gradient/ragged/plan.h"

namespace tilehound::ragged {

using common::shared_address;
using common::uniform;

constexpr int kConsumerWarps = 4 * kConsumers;
constexpr int kProducerWarp = kConsumerWarps;
constexpr int kSchedulerWarp = kProducerWarp + 1;
constexpr int kThreads = 128 * (kConsumers + 1);

// A stage has a strip of A for each consumer, and then those of B.
constexpr int kStages = 4;
constexpr int kRowBytes = 2 * kStrip;
constexpr int kSliceBytes = kSliceRows * kRowBytes;
constexpr int kStripBytes = kStepRows * kRowBytes;
constexpr int kStageBytes = (kConsumers + kStripsOfB) * kStripBytes;

// Each consumer warp has two buffers for a strip of its rows of D.
constexpr int kWarpRows = 16;
constexpr int kBufferBytes = kWarpRows * kRowBytes;
constexpr int kBufferOffset = kStages * kStageBytes;

constexpr int kJobBytes = 16;
constexpr int kJobOffset = kBufferOffset + 2 * kConsumerWarps * kBufferBytes;
constexpr int kJobBarrierOffset = kJobOffset + Config::ahead * kJobBytes;
constexpr int kStageBarrierOffset = kJobBarrierOffset + 16 * Config::ahead;

constexpr WeightGradientLaunch kLaunch{.type = Config::type,
                                       .threads = kThreads,
                                       .shared_bytes = kStageBarrierOffset + 16 * kStages,
                                       .cluster = kCluster,
                                       .tile = kTile,
                                       .step_rows = kStepRows,
                                       .slice_rows = kSliceRows,
                                       .store_rows = kWarpRows};

using Pipeline = common::StageRing<kStages, kStageBytes, kStageBarrierOffset, kCluster>;
using JobRing = common::StageRing<Config::ahead, kJobBytes, kJobBarrierOffset, kCluster>;

__device__ __forceinline__ int own_rank() { return blockIdx.x % kCluster; }

}  // namespace tilehound::ragged
