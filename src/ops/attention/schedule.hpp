// How a call's tiles are divided among the clusters. The launcher and the cost model share it.
#pragma once

#include "ops/attention/shape.hpp"

namespace tilehound::attention {

// With variable lengths, an upper bound. A call may have at most kMaxTiles.
constexpr int64_t kMaxTiles = int64_t{1} << 30;
int64_t count_tiles(const AttentionLaunch& launch, const AttentionParams& call);

// The steps of the longest tile.
int64_t longest_steps(const AttentionLaunch& launch, const AttentionParams& call);

// Tiles are cut only so far as their parts fit `scratch_bytes`.
AttentionSchedule make_schedule(const AttentionLaunch& launch, const AttentionParams& call,
                                int64_t resident_clusters, size_t scratch_bytes);

// Sets a call's `schedule`, and if it is paged its `paged_schedule`.
void schedule_call(AttentionParams& call, const AttentionLaunch& launch, int64_t resident_clusters,
                   size_t scratch_bytes);

}  // namespace tilehound::attention
