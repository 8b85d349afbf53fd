// The jobs of a paged call. Its lengths are known only on the GPU, so every warp that needs the jobs works
// them out for itself. The host includes this too, to test it.
//
// A long prompt's tiles go whole, in rounds: all clusters then read the same keys at the same time, from L2.
// What does not fill a round, which is every tile when decoding, is laid end to end, and cut into equal
// shares of steps (stream-K). A share goes to a gang of clusters that work on neighbouring heads, so that
// they read whole tokens of a page together.
#pragma once

#include "attention/schedule.h"

// For what calls a warp's intrinsics. In a constexpr function, nvcc drops such calls without a word.
#ifdef __CUDACC__
#define TILEHOUND_IN_WARP __device__ __forceinline__
#else
#define TILEHOUND_IN_WARP
#endif

namespace tilehound::attention {

constexpr int kLanes = 32;

// Where a sequence's queries are, and how many keys it has. Whatever the tables hold, both fit the tensors.
constexpr Job paged_sequence(const AttentionParams& params, int sequence) {
  Job job{.sequence = sequence, .queries = params.total_queries};
  read_range(params.query_starts + sequence, params.total_queries, job.query_start, job.queries);
  job.keys = least(greatest(params.cache.lengths[sequence], 0), params.total_keys);
  return job;
}

// All lanes of a warp call its members together. `Warp` has:
//
//   first(from, end, holds)      the least i from `from` up to `end` for which holds(i), or else `end`
//   any(flag)                    whether it is set in some lane
//   Sums(value)                  the running sums of value(lane), with total() and
//     find(position, before)     the first lane whose sum exceeds `position`, and the sum before it
template <int kTileTokens, int kTileHeads, int kTileKeys, class Warp>
class PagedScheduler {
 public:
  // Calls visit(job) for each job of a cluster. A sequence without keys has none.
  template <class Visit>
  static TILEHOUND_IN_WARP void for_each_job(const AttentionParams& params, u32 cluster, Visit visit) {
    const bool has_rounds = walk_share(params, cluster, [&](const Job& job, u32 /*parts*/) {
      visit(job);
      return true;
    });
    if (has_rounds) walk_rounds(params, cluster, visit);
  }

  // A cut tile is joined on behalf of the cluster in whose share it ends. Returns the number of its parts, or
  // 0 if there is no such tile. They lie in the slots from tile.slot on.
  static TILEHOUND_IN_WARP u32 tile_to_join(const AttentionParams& params, u32 cluster, Job& tile) {
    u32 found = 0;
    walk_share(params, cluster, [&](const Job& job, u32 parts) {
      tile = job;
      tile.slot -= static_cast<int>(parts) - 1;
      found = parts;
      return false;
    });
    return found;
  }

 private:
  struct Work {
    Job sequence;
    u32 tiles;  // Of a strip.
    u32 rounds;
    u32 shared_tiles;  // The first ones, which the rounds leave over.
    u32 items;         // An item is one of those, in as many strips as a gang has clusters.
    u32 steps;         // What an item counts as.
  };

  static constexpr Work work_of(const AttentionParams& params, int sequence) {
    // A shorter job takes as long, because it waits for its queries.
    constexpr int kLeastSteps = 2;
    const PagedSchedule& schedule = params.paged_schedule;
    const Divisor& strips = params.schedule.sequence_strips;
    Work work{.sequence = paged_sequence(params, sequence)};
    work.tiles = work.sequence.keys > 0 ? ceil_div<u32>(work.sequence.queries, kTileTokens) : 0;
    // A last round that is nearly full costs less than cutting its tiles would.
    work.rounds = schedule.clusters.quotient(work.tiles * strips.value + schedule.clusters.value / 6);
    work.shared_tiles =
        work.tiles - least(work.tiles, strips.quotient(work.rounds * schedule.clusters.value));
    work.items = work.shared_tiles * schedule.tile_items.value;
    const Job middle = job_of(params, work, work.shared_tiles / 2, 0);
    // Where a share has several sequences, each new job also costs about a step.
    const int starting = params.batch > static_cast<int>(schedule.gangs.value) ? 1 : 0;
    work.steps = least(greatest(middle.steps + starting, kLeastSteps), schedule.most_steps);
    return work;
  }

  static constexpr Job job_of(const AttentionParams& params, const Work& work, u32 tile, u32 strip) {
    Job job = work.sequence;
    job.head = static_cast<int>(strip) * kTileHeads;
    job.token = static_cast<int>(tile) * kTileTokens;
    find_keys(job, params.mask, kTileTokens, 0);
    // A box can be cut short at its start or at its end, but not at both.
    const int box_tokens = params.paged_schedule.box_tokens;
    if ((job.first_key | (box_tokens - 1)) < job.keys) job.first_key &= -box_tokens;
    count_steps(job);
    return job;
  }

  static constexpr void count_steps(Job& job) {
    job.steps = static_cast<int>(ceil_div<u32>(greatest(job.key_end - job.first_key, 1), kTileKeys));
  }

  // Calls visit(job, parts) until it returns false. `parts` is 0 unless the job ends a cut tile. Returns
  // whether any sequence has rounds.
  template <class Visit>
  static TILEHOUND_IN_WARP bool walk_share(const AttentionParams& params, u32 cluster, Visit visit) {
    const PagedSchedule& schedule = params.paged_schedule;
    const int lane_sequences = static_cast<int>(ceil_div<u32>(params.batch, kLanes));
    bool has_rounds = false;
    const typename Warp::Sums sums([&](int lane) {
      u32 steps = 0;
      for (int i = lane * lane_sequences; i < least((lane + 1) * lane_sequences, params.batch); ++i) {
        const Work work = work_of(params, i);
        steps += work.items * work.steps;
        has_rounds |= work.rounds > 0;
      }
      return steps;
    });
    has_rounds = Warp::any(has_rounds);

    const u32 gang = schedule.gang_clusters.quotient(cluster);
    const u32 member = remainder(cluster, schedule.gang_clusters);
    const u32 share = schedule.gangs.quotient(sums.total() + schedule.gangs.value - 1);
    const u32 begin = gang * share;
    if (gang >= schedule.gangs.value || begin >= sums.total()) return has_rounds;
    const u32 end = least(share, sums.total() - begin) + begin;

    u32 start = 0;  // Of the item, in steps.
    for (int sequence = sums.find(begin, start) * lane_sequences; sequence < params.batch && start < end;) {
      const Work work = work_of(params, sequence);
      u32 item = 0;
      if (start + work.steps <= begin)
        item = start + work.items * work.steps <= begin ? work.items : (begin - start) / work.steps;
      for (start += item * work.steps; item < work.items && start < end; ++item, start += work.steps) {
        // The steps of the item that lie in other shares. One that is not cut goes with its first.
        const bool may_cut = work.steps > schedule.most_uncut_steps;
        const u32 before = start < begin ? begin - start : 0;
        const u32 after = may_cut && start + work.steps > end ? start + work.steps - end : 0;
        if (before > 0 && !may_cut) continue;

        // Short and long tiles alternate, so that any two take about as long as they count.
        const u32 turn = schedule.tile_items.quotient(item);
        Job job = job_of(params, work, turn % 2 == 0 ? turn / 2 : work.shared_tiles - 1 - turn / 2,
                         remainder(item, schedule.tile_items) * schedule.gang_clusters.value + member);
        const u32 first_gang = before > 0 ? start / share : gang;
        if (before + after > 0) {
          // A tile's keys run against the shares. So shares begin with first keys and end with last ones, and
          // those of one sequence meet in L2.
          if (before > 0)
            job.key_end =
                least(job.key_end, job.first_key + static_cast<int>(work.steps - before) * kTileKeys);
          job.first_key += static_cast<int>(after) * kTileKeys;
          count_steps(job);
          // Consecutive within a tile, and the next cut tile starts in this one's last gang at the earliest.
          job.slot = static_cast<int>(2 * member * schedule.gangs.value + first_gang + gang);
        }
        if (!visit(job, before > 0 && after == 0 ? gang - first_gang + 1 : 0)) return has_rounds;
      }
      ++sequence;
      if (work.items == 0)
        sequence = Warp::first(sequence, params.batch, [&](int i) { return work_of(params, i).items > 0; });
    }
    return has_rounds;
  }

  // The longest tiles first. Every other round runs backwards, which evens that out.
  template <class Visit>
  static TILEHOUND_IN_WARP void walk_rounds(const AttentionParams& params, u32 cluster, Visit visit) {
    const Divisor& strips = params.schedule.sequence_strips;
    const u32 clusters = params.schedule.clusters;
    for (int sequence = 0;; ++sequence) {
      sequence = Warp::first(sequence, params.batch, [&](int i) { return work_of(params, i).rounds > 0; });
      if (sequence == params.batch) return;
      const Work work = work_of(params, sequence);
      const u32 units = (work.tiles - work.shared_tiles) * strips.value;
      for (u32 round_start = 0; round_start < units; round_start += clusters) {
        if (const u32 unit = round_start + cluster; unit < units)
          visit(job_of(params, work, work.tiles - 1 - strips.quotient(unit), remainder(unit, strips)));
        cluster = clusters - 1 - cluster;
      }
    }
  }
};

}  // namespace tilehound::attention
