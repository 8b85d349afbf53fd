// The schedule of a grouped product, which only the device can make: the groups' sizes are in its memory.
#pragma once

#include "gemm/schedule.cuh"
#include "ptx/async_copy.cuh"

namespace tilehound {

// Tiles are ordered group by group, and within a group as in GemmSchedule. A thread walks the groups once, as
// its jobs lead it through them, so it needs no table. It reads an operand: the previous kernel must have
// ended.
//
// With a kGrain, a group's tiles share its rows evenly, in multiples of that many, and each job's group_end
// is the end of its own share.
template <const GemmLaunch& kLaunch, int kGrain = 0>
class GroupWalk {
  using Tiles = Scheduler<kLaunch>;
  static constexpr u32 kClusterRows = Tiles::kClusterM * Tiles::kTileM;

 public:
  // Called by a whole warp. A walk would otherwise wait for L2 at every eighth group.
  static __device__ __forceinline__ void prefetch(const GemmParams& params) {
#pragma unroll 1
    for (int group = threadIdx.x % 32 * 8; group < params.batch; group += 32 * 8)
      ptx::prefetch_into_l1(params.group_ends + group);
  }

  // False if there are no more jobs. `index` must not be less than in the last call.
  __device__ __forceinline__ bool find(const GemmParams& params, u32 index, Job& job) {
    if (group_ == params.batch) return false;
    int stated_end = params.group_ends[group_];
#pragma unroll 1
    for (; group_ < params.batch; ++group_) {
      const int end = max(begin_, min(stated_end, params.m));
      stated_end = params.group_ends[min(group_ + 1, params.batch - 1)];  // Ahead of its use.
      const u32 rows = ceil_div<u32>(end - begin_, kClusterRows);
      const u32 tiles = rows * params.schedule.columns;
      if (index - first_tile_ < tiles) {
        job = tile_of(params.schedule, index - first_tile_, rows, end);
        return true;
      }
      first_tile_ += tiles;
      begin_ = end;
    }
    return false;
  }

 private:
  __device__ __forceinline__ Job tile_of(const GemmSchedule& schedule, u32 tile, u32 rows, int end) const {
    const u32 band = schedule.band_tiles.quotient(tile);
    tile -= band * schedule.band_tiles.value;
    const u32 height = min(Tiles::kBand, rows - band * Tiles::kBand);
    const u32 column = tile / height;
    const u32 row = band * Tiles::kBand + tile - column * height;
    const Seat seat = Tiles::own_seat();
    const u32 place = row * Tiles::kClusterM + seat.m;
    int first = begin_ + int(place) * Tiles::kTileM;
    if constexpr (kGrain > 0) {
      const u32 grains = ceil_div<u32>(end - begin_, kGrain);
      const u32 least = grains / (rows * Tiles::kClusterM);
      const u32 taller = grains - least * rows * Tiles::kClusterM;
      first = begin_ + int(place * least + min(place, taller)) * kGrain;
      end = first + min(end - first, int(least + (place < taller)) * kGrain);
    }
    return {.m = first,
            .n = int(column * Tiles::kClusterN + seat.n) * Tiles::kTileN,
            .batch = group_,
            .first_step = 0,
            .steps = int(schedule.steps),
            .slot = -1,
            .group_end = end};
  }

  int group_ = 0;
  int begin_ = 0;       // The group's first row,
  u32 first_tile_ = 0;  // and the index of its first job.
};

// One block's jobs, grouped or not.
template <const GemmLaunch& kLaunch, int kGrain = 0>
class JobWalk {
  using Tiles = Scheduler<kLaunch>;

 public:
  // False if there is no job, which only groups can cause.
  __device__ __forceinline__ bool find(const GemmParams& params, Job& job) {
    if constexpr (kLaunch.kind.grouped) return groups_.find(params, index_, job);
    job = Tiles::job(params.schedule, index_);
    return true;
  }

  __device__ __forceinline__ bool find_next(const GemmParams& params, Job& job) {
    return Tiles::advance(params.schedule, index_) && find(params, job);
  }

  template <class Work>
  __device__ __forceinline__ void for_each(const GemmParams& params, Work work) {
    do {
      Job job{};
      if (!find(params, job)) break;
      work(job);
    } while (Tiles::advance(params.schedule, index_));
  }

 private:
  u32 index_ = Tiles::first_index();
  GroupWalk<kLaunch, kGrain> groups_;
};

}  // namespace tilehound
