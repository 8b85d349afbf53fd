// From the units of an AttentionSchedule to jobs. The host includes this too, to test it.
#pragma once

#include "attention/launch.h"

namespace tilehound::attention {

// A work tile: a tile of queries, and a range of keys for it.
struct Job {
  int sequence = 0;
  int head = 0;         // The first of the tile.
  int token = 0;        // The first of the tile, within its sequence.
  int slot = -1;        // In scratch, if the job is a part of a tile.
  int query_start = 0;  // The sequence's first token among all. 0 unless lengths vary.
  int queries = 0;      // Of the sequence.
  int key_start = 0;
  int keys = 0;  // With key ranges, the end of the sequence's.
  int first_key = 0;
  int key_end = 0;  // Keys from here on are hidden. A job without keys still takes one step.
  int steps = 0;    // 0 if there is no such job.
  int shift = 0;    // From a query's token to the key on its diagonal.
};

constexpr int least(int a, int b) { return a < b ? a : b; }
constexpr int greatest(int a, int b) { return a > b ? a : b; }

constexpr u32 remainder(u32 dividend, const Divisor& divisor) {
  return dividend - divisor.quotient(dividend) * divisor.value;
}

// `length` comes as the longest allowed. Whatever the array holds, the range lies within the tensor.
constexpr void read_range(const int* starts, int total, int& start, int& length) {
  start = least(greatest(starts[0], 0), total);
  length = least(least(greatest(starts[1], start), total) - start, length);
}

// Gives a job all the keys from `first_key` on that its tile sees.
constexpr void find_keys(Job& job, const AttentionMask& mask, int tile_tokens, int first_key) {
  job.shift = mask.bottom_right ? job.keys - job.queries : 0;
  job.first_key = greatest(job.token + job.shift - mask.before, first_key);
  job.key_end = least(least(job.token + tile_tokens, job.queries) + job.shift + mask.after, job.keys);
}

// With variable lengths the host cannot count tiles. It allows each strip of sequence b as many as
// first_slot(b + 1) - first_slot(b), which is at most one too many.
constexpr u32 first_slot(u32 query_start, u32 sequence, u32 tile_tokens) {
  return query_start / tile_tokens + sequence;
}

template <int kTileTokens, int kTileHeads, int kTileKeys, bool kKeyRanges = false>
class Scheduler {
 public:
  // Calls visit(job) for each job of a cluster. Every other round runs backwards, which evens out a list of
  // ever shorter units.
  template <class Visit>
  static constexpr void for_each_job(const AttentionParams& params, u32 cluster, Visit visit) {
    const AttentionSchedule& schedule = params.schedule;
    bool second = false;
    for (u32 round_start = 0; round_start + cluster < schedule.units;) {
      const u32 unit = round_start + cluster;
      const Job job = job_of(params, unit, second);
      second = !second && unit < schedule.paired_units;
      if (!second) {
        round_start += schedule.clusters;
        cluster = schedule.clusters - 1 - cluster;
      }
      if (job.steps > 0) visit(job);
    }
  }

  // The unit's job, or the second of a pair.
  static constexpr Job job_of(const AttentionParams& params, u32 unit, bool second) {
    const AttentionSchedule& schedule = params.schedule;
    Job job{.queries = params.queries, .keys = params.keys};
    u32 part = 0;
    if (unit >= schedule.whole_units) {
      job.slot = static_cast<int>(unit - schedule.whole_units);
      unit = schedule.whole_units + schedule.parts.quotient(job.slot);
      part = remainder(job.slot, schedule.parts);
    }
    const int tile =
        params.query_starts == nullptr ? place(schedule, unit, second, job) : search(params, unit, job);
    job.token = tile * kTileTokens;
    if (tile < 0 || job.token >= job.queries) return job;

    int first_key = 0;
    if constexpr (kKeyRanges) {
      read_range(params.key_ranges + 2 * job.sequence, params.keys, first_key, job.keys);
      job.keys += first_key;
    }
    find_keys(job, params.mask, kTileTokens, first_key);
    u32 steps = ceil_div<u32>(greatest(job.key_end - job.first_key, 0), kTileKeys);
    if (job.slot >= 0) {
      const u32 long_parts = remainder(steps, schedule.parts);
      steps = schedule.parts.quotient(steps);
      job.first_key += static_cast<int>(part * steps + (part < long_parts ? part : long_parts)) * kTileKeys;
      steps += part < long_parts ? 1 : 0;
      job.key_end = least(job.key_end, job.first_key + static_cast<int>(steps) * kTileKeys);
    }
    job.steps = greatest(static_cast<int>(steps), 1);
    return job;
  }

 private:
  // These two set the job's sequence and head, and return its tile's number in the strip.
  static constexpr int place(const AttentionSchedule& schedule, u32 unit, bool second, Job& job) {
    const u32 tiles = schedule.strip_tiles.value;
    u32 strip = schedule.strip_tiles.quotient(unit);
    u32 tile = tiles - 1 - remainder(unit, schedule.strip_tiles);
    if (unit < schedule.paired_units) {
      // Of an odd number of tiles, the longest has no partner.
      const u32 pair = remainder(unit, schedule.strip_pairs);
      strip = schedule.strip_pairs.quotient(unit);
      tile = second ? pair - tiles % 2 : tiles - 1 - pair;
    } else if (schedule.sorted_units > 0) {
      strip = schedule.paired_strips + remainder(unit - schedule.paired_units, schedule.sorted_strips);
      tile = tiles - 1 - schedule.sorted_strips.quotient(unit - schedule.paired_units);
    }
    job.sequence = static_cast<int>(schedule.sequence_strips.quotient(strip));
    job.head = static_cast<int>(remainder(strip, schedule.sequence_strips)) * kTileHeads;
    return static_cast<int>(tile);
  }

  static constexpr int search(const AttentionParams& params, u32 unit, Job& job) {
    const auto slots_before = [&](int sequence) {
      return first_slot(params.query_starts[sequence], sequence, kTileTokens);
    };
    const u32 slot = params.schedule.sequence_strips.quotient(unit);
    for (int end = params.batch; end - job.sequence > 1;) {
      const int middle = (job.sequence + end) / 2;
      if (slots_before(middle) <= slot) {
        job.sequence = middle;
      } else {
        end = middle;
      }
    }
    job.head = static_cast<int>(remainder(unit, params.schedule.sequence_strips)) * kTileHeads;
    read_range(params.query_starts + job.sequence, params.total_queries, job.query_start, job.queries);
    read_range(params.key_starts + job.sequence, params.total_keys, job.key_start, job.keys);
    const u32 tiles = ceil_div<u32>(job.queries, kTileTokens);
    const u32 earlier = slot - slots_before(job.sequence);
    return earlier < tiles ? static_cast<int>(tiles - 1 - earlier) : -1;
  }
};

}  // namespace tilehound::attention
