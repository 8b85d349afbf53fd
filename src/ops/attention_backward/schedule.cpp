#include "ops/attention_backward/schedule.hpp"

#include <algorithm>
#include <cmath>

#include "attention_backward/schedule.h"
#include "ops/attention/shape.hpp"

namespace tilehound::attention_backward {
namespace {

// In steps: what a job costs besides its own, and a turn at a key tile's sum.
constexpr double kJobSteps = 1;
constexpr double kSumSteps = 2;

// The key tiles of a call, before any is divided.
struct Work {
  double tiles;
  double mean_steps;  // For one query head.
  double most_steps;
  u32 sequence_tiles;
};

Work work_of(const BackwardLaunch& launch, const AttentionParams& call) {
  attention::Shape shape = attention::shape_of(launch.kind, call);
  if (shape.variable_lengths) {
    // Most of the work is in the longer sequences.
    shape.queries = (call.queries + ceil_div(call.total_queries, call.batch) + 1) / 2;
    shape.keys = (call.keys + ceil_div(call.total_keys, call.batch) + 1) / 2;
    shape.batch = ceil_div<int64_t>(call.total_keys, shape.keys);
  }
  const auto tiles = static_cast<double>(ceil_div<int64_t>(shape.keys, launch.tile_keys));
  const int reach = std::min(call.queries, call.mask.before + call.mask.after + launch.tile_keys);
  const double most = ceil_div(reach, launch.tile_queries);
  const double mean = visible_pairs(shape) / (tiles * launch.tile_keys * launch.tile_queries);
  return {tiles * static_cast<double>(shape.batch * shape.kv_heads), std::min(mean + 1, most), most,
          static_cast<u32>(tiles)};
}

u32 slots_for(const AttentionParams& call, int longest, int total, int tile_tokens) {
  return call.query_starts == nullptr ? call.batch * ceil_div<u32>(longest, tile_tokens)
                                      : first_slot(total, call.batch, tile_tokens);
}

void lay_out(BackwardSchedule& schedule, u32 strips, u32 lanes, u32 early_bands, u32 skew) {
  const u32 tiles = schedule.strip_tiles.value;
  schedule.lanes = Divisor(lanes);
  schedule.skew = early_bands > 0 ? std::min(skew, tiles) : 0;
  schedule.early_strips = early_bands * lanes;
  schedule.early_rows = early_bands * tiles;
  schedule.last_strips = strips - schedule.early_strips;
  schedule.last_lanes = Divisor(schedule.last_strips + (schedule.skew > 0 ? lanes : 0));
  schedule.units = (schedule.early_strips + schedule.last_lanes.value) * tiles * schedule.query_parts.value;
}

// For strips whose jobs get ever shorter.
void lay_out_skewed(BackwardSchedule& schedule, u32 strips, double lanes, double last_strips) {
  const auto early_bands = static_cast<u32>(std::max(std::round((strips - last_strips) / lanes), 0.0));
  lay_out(schedule, strips, static_cast<u32>(lanes), early_bands, schedule.strip_tiles.value);
}

// With about as many last strips as lanes.
void lay_out_evenly(BackwardSchedule& schedule, u32 strips, double lanes, u32 skew) {
  const auto bands = static_cast<u32>(std::max(strips / lanes + 0.25, 1.0));
  lay_out(schedule, strips, strips / bands, bands - 1, skew);
}

}  // namespace

Timetable make_timetable(const BackwardLaunch& launch, const AttentionParams& call, int blocks) {
  const Work work = work_of(launch, call);
  const int group = call.heads / call.kv_heads;
  Timetable best{.steps = INFINITY};
  BackwardSchedule& schedule = best.schedule;
  double job_steps = 0;
  const auto consider = [&](int job_heads, int query_parts) {
    const int parts = group / job_heads * query_parts;
    const double share = static_cast<double>(job_heads) / query_parts;
    const double extra = kJobSteps + (parts > 1 ? kSumSteps : 0);
    const double mean = share * work.mean_steps + extra;
    // Blocks end up to a job apart, and the last key tile's jobs one after another.
    const double steps =
        std::max(work.tiles * parts * mean / blocks + mean / 2, share * work.most_steps + extra) +
        (parts - 1) * kSumSteps / 2;
    if (steps >= best.steps) return;
    best.steps = steps;
    job_steps = mean;
    schedule.job_heads = Divisor(job_heads);
    schedule.query_parts = Divisor(query_parts);
  };
  for (int job_heads = std::min(group, 256); job_heads > 0; --job_heads) {
    if (group % job_heads == 0 && (job_heads == 1 || job_heads * work.mean_steps <= launch.most_steps))
      consider(job_heads, 1);
  }
  const bool variable = call.query_starts != nullptr;
  schedule.query_slots = slots_for(call, call.queries, call.total_queries, launch.tile_queries);
  schedule.key_slots = slots_for(call, call.keys, call.total_keys, launch.tile_keys);
  // Only few key tiles are dealt out, since their sums take memory that other libraries do without.
  if (u64{schedule.key_slots} * call.heads < 3U * blocks) {
    for (const int query_parts : {2, 3, 4, 6, 8, 12, 16, 24, 32}) consider(1, query_parts);
  }

  schedule.head_parts = Divisor(group / schedule.job_heads.value);
  schedule.kv_heads = Divisor(call.kv_heads);
  schedule.strip_tiles = Divisor(variable ? schedule.key_slots : schedule.key_slots / call.batch);
  const u32 strips = (variable ? 1 : call.batch) * call.kv_heads * schedule.head_parts.value;
  // A job starts every job_steps / blocks, and a row has lanes * query_parts of them.
  const double row_share = 1.0 * blocks / schedule.query_parts.value;
  // A window already keeps a key tile some steps behind the one before.
  const double lag = goes_by_head(call.mask, call.queries) ? 1.0 * launch.tile_keys / launch.tile_queries : 0;
  const double lanes = std::max((launch.spacing / 10.0 - 0.75 * lag) * row_share / job_steps, 1.0);
  if (!variable && work.most_steps > 1.3 * work.mean_steps) {
    // Too few lanes cost far more than too many. Two rounds of jobs, longest first, end nearly together.
    const double whole = std::floor(lanes + 0.85);
    lay_out_skewed(schedule, strips, whole, 2 * std::max(whole, row_share / schedule.strip_tiles.value));
  } else {
    lay_out_evenly(schedule, strips, std::round(lanes), variable ? work.sequence_tiles : 0);
  }
  schedule.head_tiles = variable ? schedule.query_slots : schedule.query_slots / call.batch;
  // Where all strips are alike, one takes over the sums of another whose rows all come before its own.
  const u32 live_strips =
      variable || call.key_ranges != nullptr ? strips : schedule.lanes.value + schedule.last_strips;
  schedule.query_sums =
      Divisor(std::min(live_strips, strips) * schedule.job_heads.value * schedule.head_tiles);
  return best;
}

}  // namespace tilehound::attention_backward
