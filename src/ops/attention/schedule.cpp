#include "ops/attention/schedule.hpp"

#include <algorithm>
#include <bit>

#include "attention/schedule.h"

namespace tilehound::attention {
namespace {

// Whether later queries see so many more keys that the order of the tiles matters.
bool is_triangular(const AttentionParams& call) {
  const int64_t first_sees =
      (call.mask.bottom_right ? call.keys - call.queries : 0) + int64_t{call.mask.after};
  const int64_t last_sees = std::min<int64_t>(first_sees + call.queries, call.keys);
  return call.query_starts == nullptr && 2 * first_sees < last_sees &&
         2 * int64_t{call.mask.before} > last_sees;
}

// Into how many parts to cut the tiles of a last round, so that it ends soonest.
int64_t best_parts(int64_t tiles, int64_t steps, int64_t clusters, int64_t most) {
  // In steps: what it costs to start and store a job, and to run the second kernel.
  constexpr int64_t kJobCost = 1;
  constexpr int64_t kJoinCost = 2;
  int64_t best = 1;
  int64_t least_cost = steps + kJobCost;
  for (int64_t parts = 2; parts <= std::min(most, steps); ++parts) {
    const int64_t cost = ceil_div(tiles * parts, clusters) * (ceil_div(steps, parts) + kJobCost) + kJoinCost;
    if (cost < least_cost) {
      best = parts;
      least_cost = cost;
    }
  }
  return best;
}

// The most that divide the strips, and leave hardly any cluster out of a gang.
u32 gang_clusters(u32 strips, u32 clusters) {
  u32 size = 8;
  while (strips % size != 0 || clusters % size > clusters / 32) --size;
  return size;
}

}  // namespace

int64_t count_tiles(const AttentionLaunch& launch, const AttentionParams& call) {
  const int64_t strips = call.heads / launch.tile_heads;
  if (call.query_starts != nullptr)
    return strips * first_slot(call.total_queries, call.batch, launch.tile_tokens);
  return strips * call.batch * ceil_div(call.queries, launch.tile_tokens);
}

int64_t longest_steps(const AttentionLaunch& launch, const AttentionParams& call) {
  const int64_t tokens = std::min(launch.tile_tokens, call.queries);
  const int64_t last_sees = call.mask.bottom_right ? call.keys : int64_t{call.queries} + call.mask.after;
  const int64_t window = tokens + call.mask.before + call.mask.after;
  return ceil_div<int64_t>(std::min({last_sees, window, int64_t{call.keys}}), launch.tile_keys);
}

AttentionSchedule make_schedule(const AttentionLaunch& launch, const AttentionParams& call,
                                int64_t resident_clusters, size_t scratch_bytes) {
  const auto resident = static_cast<u32>(resident_clusters);
  const auto tiles = static_cast<u32>(count_tiles(launch, call));
  const u32 strip_tiles = ceil_div(call.queries, launch.tile_tokens);
  AttentionSchedule schedule{.units = tiles,
                             .whole_units = tiles,
                             .strip_tiles = Divisor(strip_tiles),
                             .strip_pairs = Divisor(ceil_div(strip_tiles, 2U)),
                             .sequence_strips = Divisor(call.heads / launch.tile_heads),
                             .group = Divisor(call.heads / call.kv_heads)};

  if (launch.sorted_rounds > 0 && strip_tiles > 1 && 2 * tiles > resident && is_triangular(call)) {
    const u32 strips = tiles / strip_tiles;
    schedule.sorted_strips =
        Divisor(std::min(strips, ceil_div(launch.sorted_rounds * resident, strip_tiles)));
    schedule.sorted_units = schedule.sorted_strips.value * strip_tiles;
    schedule.paired_strips = strips - schedule.sorted_strips.value;
    schedule.paired_units = schedule.paired_strips * schedule.strip_pairs.value;
    schedule.units = schedule.whole_units = schedule.paired_units + schedule.sorted_units;
  } else if (const u32 last = tiles % resident; last > 0 && launch.max_parts > 1) {
    const auto fitting = static_cast<int64_t>(scratch_bytes / sizeof(float) / launch.part_floats / last);
    const auto parts = static_cast<u32>(best_parts(last, longest_steps(launch, call), resident,
                                                   std::min<int64_t>(launch.max_parts, fitting)));
    if (parts > 1) {
      schedule.parts = Divisor(parts);
      schedule.whole_units = tiles - last;
      schedule.units = schedule.whole_units + last * parts;
    }
  }
  schedule.clusters = std::min(schedule.units, resident);
  return schedule;
}

void schedule_call(AttentionParams& call, const AttentionLaunch& launch, int64_t resident_clusters,
                   size_t scratch_bytes) {
  if (!launch.features.paged) {
    call.schedule = make_schedule(launch, call, resident_clusters, scratch_bytes);
    return;
  }
  constexpr int64_t kMostClusters = 1024;
  constexpr u32 kMostUncutSteps = 4;  // Joining would cost what cutting saves.
  const auto clusters = static_cast<u32>(std::min(resident_clusters, kMostClusters));
  const u32 strips = call.heads / launch.tile_heads;
  const u32 gang = gang_clusters(strips, clusters);
  const size_t fitting_gangs =
      launch.max_parts > 1 ? scratch_bytes / sizeof(float) / launch.part_floats / 2 / gang : 0;
  const bool cuts = fitting_gangs > 1 && longest_steps(launch, call) > kMostUncutSteps;
  const auto gangs = static_cast<u32>(std::min<size_t>(clusters / gang, cuts ? fitting_gangs : clusters));
  call.schedule = {.units = cuts ? 2 * gangs * gang : 0,
                   .clusters = clusters,
                   .sequence_strips = Divisor(strips),
                   .group = Divisor(call.heads / call.kv_heads)};
  // A sequence's rounds leave fewer than clusters + strips tiles over.
  const int64_t most_items = int64_t{call.batch} * (clusters + strips);
  call.paged_schedule = {.clusters = Divisor(clusters),
                         .gang_clusters = Divisor(gang),
                         .gangs = Divisor(gangs),
                         .tile_items = Divisor(strips / gang),
                         .page_size = Divisor(call.cache.page_size),
                         .box_tokens = 1 << std::countr_zero<u32>(call.cache.page_size | launch.tile_keys),
                         .most_uncut_steps = cuts ? kMostUncutSteps : ~0U,
                         .most_steps = static_cast<int>((INT32_MAX - kMostClusters) / most_items)};
}

}  // namespace tilehound::attention
