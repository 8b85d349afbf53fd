// From the units of a BackwardSchedule to jobs. The host includes this too, to test it.
//
// The key tiles that a query tile sees add to its dQ in ascending order, and the jobs of one key tile add to
// its dK and dV in the order of their units. So a job only ever waits for one with a lower unit, which some
// block has taken already.
#pragma once

#include "attention/schedule.h"
#include "attention_backward/launch.h"

namespace tilehound::attention_backward {

using attention::first_slot;
using attention::greatest;
using attention::least;
using attention::remainder;

struct Sequence {
  int index = 0;
  int query_start = 0;  // Its first token among all. 0 unless lengths vary.
  int queries = 0;
  int key_start = 0;
  int keys = 0;
  int first_key = 0;  // Some query sees each key from here up to key_end, and none sees another.
  int key_end = 0;
  int shift = 0;  // From a query's token to the key on its diagonal.
};

struct TileRange {
  int first = 0;
  int end = 0;
};

// A work tile: a tile of keys, and some of the query tiles and heads that see it. Its steps go through the
// heads, and then on to a lower query tile; or they make a pass down all its query tiles for each head.
struct Job {
  Sequence sequence;
  int steps = 0;  // 0 if there is no such job.
  int kv_head = 0;
  int head = 0;  // The first of its query heads.
  int key_tile = 0;
  int key = 0;  // The first of the tile.
  int top_tile = 0;
  int pass_steps = 0;
  Divisor pass_heads;
  u32 first_index = 0;  // In scratch memory, of the sequence's first query tile of head 0.
  u32 key_slot = 0;

  int begins_from = 0;     // It is the first to add to the query tiles from here on,
  int finishes_below = 0;  // and the last to add to those below this.
  int part = 0;            // Among the jobs of its key tile.
  int parts = 1;

  int first_clear_step = 0;  // In a pass, of those in which every query sees every key.
  u32 clear_steps = 0;
  int whole_steps = 0;  // After these, at least 1, no query sees the second half of the keys.
};

constexpr Sequence sequence_at(const AttentionParams& call, int index) {
  Sequence found{.index = index, .queries = call.queries, .keys = call.keys};
  if (call.query_starts != nullptr) {
    attention::read_range(call.query_starts + index, call.total_queries, found.query_start, found.queries);
    attention::read_range(call.key_starts + index, call.total_keys, found.key_start, found.keys);
  }
  found.key_end = found.keys;
  if (call.key_ranges != nullptr) {
    attention::read_range(call.key_ranges + 2 * index, call.keys, found.first_key, found.key_end);
    found.key_end += found.first_key;
  }
  found.shift = call.mask.bottom_right ? found.key_end - found.queries : 0;
  found.first_key = greatest(found.first_key, found.shift - call.mask.before);
  found.key_end =
      found.queries == 0 ? 0 : least(found.key_end, found.queries + found.shift + call.mask.after);
  return found;
}

// Under a narrow window, a key tile begins a few query tiles above the one before. If it took all its heads
// at each, it would follow so far behind that L2 had lost them.
constexpr bool goes_by_head(const AttentionMask& mask, int queries) {
  return mask.before + mask.after < queries / 5 * 2;
}

struct Place {
  u32 strip = 0;
  u32 tile = ~0U;  // As it is here if there is none.
};

// What lies at the `index`-th place of the rows and lanes.
constexpr Place place_of(const BackwardSchedule& schedule, u32 index) {
  u32 row = schedule.lanes.quotient(index);
  u32 lane = remainder(index, schedule.lanes);
  if (row >= schedule.early_rows) {
    index -= schedule.early_rows * schedule.lanes.value;
    row = schedule.last_lanes.quotient(index);
    lane = remainder(index, schedule.last_lanes);
    const u32 early_lanes = schedule.last_lanes.value - schedule.last_strips;
    if (lane >= early_lanes) return {schedule.early_strips + lane - early_lanes, row};
    row += schedule.early_rows;
  }
  const u32 first_row = schedule.lanes.quotient(lane * schedule.skew);
  if (row < first_row || row - first_row >= schedule.early_rows) return {};
  return {schedule.strip_tiles.quotient(row - first_row) * schedule.lanes.value + lane,
          remainder(row - first_row, schedule.strip_tiles)};
}

// The slots of a tensor's tiles, sequence after sequence. With variable lengths some belong to no tile.
template <int kTileTokens>
struct Slots {
  const int* starts;
  int length;  // Of each sequence, or of all together.

  constexpr u32 first_of(int sequence) const {
    if (starts == nullptr) return sequence * ceil_div<u32>(length, kTileTokens);
    return first_slot(least(greatest(starts[sequence], 0), length), sequence, kTileTokens);
  }

  constexpr int sequence_of(u32 slot, int batch) const {
    if (starts == nullptr) return static_cast<int>(slot / ceil_div<u32>(length, kTileTokens));
    int sequence = 0;
    for (int end = batch; end - sequence > 1;) {
      const int middle = (sequence + end) / 2;
      if (first_of(middle) <= slot) {
        sequence = middle;
      } else {
        end = middle;
      }
    }
    return sequence;
  }
};

template <int kTileKeys, int kTileQueries>
struct Scheduler {
  static constexpr Slots<kTileQueries> query_slots(const AttentionParams& call) {
    return {call.query_starts, call.queries};
  }
  static constexpr Slots<kTileKeys> key_slots(const AttentionParams& call) {
    return {call.key_starts, call.keys};
  }

  // A query tile's index is this, plus its head times head_tiles, plus its number in the sequence.
  static constexpr u32 first_index(const AttentionParams& call, int sequence) {
    return query_slots(call).first_of(sequence) * (call.query_starts == nullptr ? call.heads : 1);
  }

  // The query tiles that see any of the keys from `key` up to `end`.
  static constexpr TileRange tiles_seeing(const Sequence& sequence, const AttentionMask& mask, int key,
                                          int end) {
    if (key >= end) return {};
    const u32 first = greatest(key - sequence.shift - mask.after, 0);
    const u32 past = least(end - sequence.shift + mask.before, sequence.queries);
    return {static_cast<int>(first / kTileQueries), static_cast<int>(ceil_div<u32>(past, kTileQueries))};
  }

  static constexpr int query_tile(const BackwardSchedule& schedule, const Job& job, int step) {
    const u32 in_pass = step < job.pass_steps ? step : u32(step) % u32(job.pass_steps);
    return job.top_tile - static_cast<int>(job.pass_heads.quotient(in_pass) * schedule.query_parts.value);
  }

  static constexpr int query_head(const Job& job, int step) {
    return job.head + static_cast<int>(step < job.pass_steps ? remainder(step, job.pass_heads)
                                                             : u32(step) / u32(job.pass_steps));
  }

  // Fills in `job`, which may lie in shared memory.
  static constexpr void find_job(const BackwardParams& params, u32 unit, Job& job) {
    const BackwardSchedule& schedule = params.schedule;
    const AttentionParams& call = params.forward;
    job.steps = 0;
    auto [strip, slot] = place_of(schedule, schedule.query_parts.quotient(unit));
    if (slot >= schedule.strip_tiles.value) return;
    const u32 shared_head = schedule.head_parts.quotient(strip);
    job.kv_head = static_cast<int>(remainder(shared_head, schedule.kv_heads));
    job.part = static_cast<int>(remainder(strip, schedule.head_parts));
    job.head =
        static_cast<int>((job.kv_head * schedule.head_parts.value + job.part) * schedule.job_heads.value);

    int index = static_cast<int>(schedule.kv_heads.quotient(shared_head));
    if (call.key_starts == nullptr) {
      slot += key_slots(call).first_of(index);
    } else {
      index = key_slots(call).sequence_of(slot, call.batch);
    }
    if (slot < key_slots(call).first_of(index)) return;
    job.key_slot = slot;
    job.key_tile = static_cast<int>(slot - key_slots(call).first_of(index));
    job.first_index = first_index(call, index);
    job.sequence = sequence_at(call, index);
    const int seen = job.sequence.key_end - job.sequence.first_key;
    if (job.key_tile < ceil_div(seen, kTileKeys))
      find_steps(params, static_cast<int>(remainder(unit, schedule.query_parts)), job);
  }

 private:
  static constexpr void find_steps(const BackwardParams& params, int query_part, Job& job) {
    const BackwardSchedule& schedule = params.schedule;
    const AttentionMask& mask = params.forward.mask;
    const Sequence& sequence = job.sequence;
    job.key = sequence.first_key + job.key_tile * kTileKeys;
    const int end = least(job.key + kTileKeys, sequence.key_end);
    const TileRange tiles = tiles_seeing(sequence, mask, job.key, end);
    const int query_parts = least(static_cast<int>(schedule.query_parts.value), tiles.end - tiles.first);
    job.parts = static_cast<int>(schedule.head_parts.value) * query_parts;
    job.part = job.part * query_parts + query_part;
    job.top_tile = tiles.end - 1 - query_part;
    job.begins_from = tiles_seeing(sequence, mask, sequence.first_key, job.key).end;
    job.finishes_below =
        end == sequence.key_end ? tiles.end : tiles_seeing(sequence, mask, end, sequence.key_end).first;

    const bool by_head = goes_by_head(mask, sequence.queries);
    job.pass_heads = by_head ? Divisor() : schedule.job_heads;
    // The steps of a pass that take query tiles from `tile` up.
    const auto steps_from = [&](int tile) {
      const u32 count = greatest(job.top_tile + 1 - tile, 0);
      return static_cast<int>(schedule.query_parts.quotient(count + schedule.query_parts.value - 1) *
                              job.pass_heads.value);
    };
    job.pass_steps = steps_from(tiles.first);
    job.steps = job.pass_steps * (by_head ? static_cast<int>(schedule.job_heads.value) : 1);
    const TileRange late = tiles_seeing(sequence, mask, job.key + kTileKeys / 2, end);
    job.whole_steps = late.end == 0 ? 1 : job.steps - job.pass_steps + greatest(steps_from(late.first), 1);
    const u32 first_clear = greatest(end - 1 - sequence.shift - mask.after, 0);
    const u32 past_clear = greatest(job.key - sequence.shift + mask.before + 1, 0);
    job.first_clear_step = steps_from(static_cast<int>(past_clear / kTileQueries));
    const int end_step = steps_from(static_cast<int>(ceil_div<u32>(first_clear, kTileQueries)));
    job.clear_steps = end - job.key < kTileKeys ? 0 : greatest(end_step - job.first_clear_step, 0);
  }
};

}  // namespace tilehound::attention_backward
