// The device's side of GemmSchedule: which tile, and which of its steps, a block works on.
#pragma once

#include "gemm/launch.h"

namespace tilehound {

// A work tile.
struct Job {
  int m;  // The first row and column of this block's tile. In a cluster, it may lie wholly outside D.
  int n;
  int batch;
  int first_step;
  int steps;
  int slot;       // The tile of scratch that takes this block's partial sum; -1 for a whole tile.
  int group_end;  // Grouped, `batch` is the group, and the tile's rows from this one on are not its own.
};

// A block's place in its cluster.
struct Seat {
  u32 m;
  u32 n;
  u32 k;
};

template <const GemmLaunch& kLaunch>
struct Scheduler {
  static constexpr u32 kClusterM = kLaunch.cluster_m;
  static constexpr u32 kClusterN = kLaunch.cluster_n;
  static constexpr u32 kClusterK = kLaunch.cluster_k;
  static constexpr u32 kClusterTiles = kClusterM * kClusterN;
  static constexpr u32 kClusterSize = kClusterTiles * kClusterK;
  static constexpr u32 kBand = kLaunch.band;
  static constexpr int kTileM = kLaunch.tile_m;
  static constexpr int kTileN = kLaunch.tile_n;
  static constexpr bool kCutsTiles = kLaunch.max_parts > 1;
  static constexpr bool kPersistent = kLaunch.blocks_per_sm > 0;

  static constexpr u32 rank(Seat seat) { return seat.m + kClusterM * (seat.n + kClusterN * seat.k); }
  static constexpr Seat seat(u32 rank) {
    return {rank % kClusterM, rank / kClusterM % kClusterN, rank / kClusterTiles};
  }
  static __device__ Seat own_seat() { return seat(blockIdx.x % kClusterSize); }
  static __device__ u32 first_index() { return blockIdx.x / kClusterSize; }

  static __device__ Job whole_tile(const GemmSchedule& schedule, u32 tile, Seat seat) {
    const u32 batch = schedule.batch_tiles.quotient(tile);
    tile -= batch * schedule.batch_tiles.value;
    const u32 band = schedule.band_tiles.quotient(tile);
    tile -= band * schedule.band_tiles.value;

    const bool full = band < schedule.full_bands;
    u32 column = full ? tile / kBand : schedule.last_band_height.quotient(tile);
    const u32 row = band * kBand + tile - column * (full ? kBand : schedule.last_band_height.value);
    // Odd bands run backwards, and so begin with the columns of B that are still in L2.
    if (band % 2 == 1) column = schedule.columns - 1 - column;
    return {.m = int(row * kClusterM + seat.m) * kTileM,
            .n = int(column * kClusterN + seat.n) * kTileN,
            .batch = int(batch),
            .first_step = 0,
            .steps = int(schedule.steps),
            .slot = -1};
  }

  static __device__ Job job(const GemmSchedule& schedule, u32 index) {
    const Seat seat = own_seat();
    const bool cut = kCutsTiles && index >= schedule.whole_jobs;
    const u32 cut_index = index - schedule.whole_jobs;
    // Neighbouring blocks take the same slice of neighbouring tiles, and so share their operands.
    const u32 cut_tiles = schedule.parts.quotient(schedule.jobs - schedule.whole_jobs);
    const u32 slice = cut ? cut_index / cut_tiles : seat.k;
    const u32 cut_tile = cut_index - slice * cut_tiles;

    Job job = whole_tile(schedule, cut ? schedule.whole_jobs + cut_tile : index, seat);
    if (cut || kClusterK > 1) {
      job.first_step = slice * schedule.slice_steps + min(slice, schedule.long_slices);
      job.steps = schedule.slice_steps + (slice < schedule.long_slices);
    }
    if (cut) job.slot = (cut_tile * kClusterTiles + rank(seat)) * schedule.parts.value + slice;
    return job;
  }

  // Moves on to this block's next job, if it has one.
  static __device__ bool advance(const GemmSchedule& schedule, u32& index) {
    index += schedule.clusters;
    return kPersistent && index < schedule.jobs;
  }

  // Calls work(job) for each of this block's jobs. The launcher starts no cluster without one.
  template <class Work>
  static __device__ __forceinline__ void for_each_job(const GemmSchedule& schedule, Work work) {
    u32 index = first_index();
    do {
      work(job(schedule, index));
    } while (advance(schedule, index));
  }
};

}  // namespace tilehound
