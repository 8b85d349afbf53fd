// A tile takes as long as its group has rows, so tiles go to whichever cluster is free. One thread of the
// cluster takes them from a counter, and posts them to both blocks.
#pragma once

#include "ptx/peer_barrier.cuh"
#include "weight_gradient/ragged/block.cuh"

namespace tilehound::ragged {

// One block's part of a tile.
struct Job {
  int group;  // Negative after the last.
  int first_row;
  int rows;
  int top;  // In D.
  int left;
};

__device__ __forceinline__ u32 job_address(const JobRing& ring) {
  return shared_address(kJobOffset + ring.stage() * kJobBytes);
}

__device__ __forceinline__ void post_job(JobRing& ring, int group, int first_row, int rows, TilePlace place) {
  const float4 words{__int_as_float(group), __int_as_float(first_row), __int_as_float(rows),
                     __uint_as_float(place.row << 16 | place.column)};
#pragma unroll
  for (u32 rank = 0; rank < kCluster; ++rank) {
    const u32 barrier = ptx::peer_address(ring.full_barrier(), rank);
    ptx::arrive_and_expect_at_peer(barrier, kJobBytes);
    ptx::send_to_peer(ptx::peer_address(job_address(ring), rank), words, barrier);
  }
  ring.advance();
}

// By one thread of the cluster.
__device__ __forceinline__ void schedule(const WeightGradientParams& params) {
  const u32 tile_rows = ceil_div<u32>(params.height, kTile);
  const u32 tile_columns = ceil_div<u32>(params.width, kTile);
  const u32 tiles = tile_rows * tile_columns;
  JobRing ring;
  int passed = 0, begin = 0, end = 0;  // How many groups' ends have been read, and the last one's rows.
  while (true) {
    ring.wait_until_empty();
    const u32 index = atomicAdd(params.counter, 1);
    const int group = index / tiles;
    if (group >= params.groups) return post_job(ring, -1, 0, 0, {});
#pragma unroll 1
    for (; passed <= group; ++passed) {
      begin = end;
      end = max(begin, min(params.group_ends[passed], params.rows));
    }
    post_job(ring, group, begin, end - begin, place_of(index % tiles, tile_rows, tile_columns, Config::band));
  }
}

// By a whole warp.
template <class Work>
__device__ __forceinline__ void for_each_job(Work work) {
  for (JobRing ring;; ring.advance()) {
    ring.wait_until_full();
    const float4 words = ptx::load_shared(job_address(ring));
    const u32 place = uniform(__float_as_int(words.w));
    const Job job{.group = uniform(__float_as_int(words.x)),
                  .first_row = uniform(__float_as_int(words.y)),
                  .rows = uniform(__float_as_int(words.z)),
                  .top = int(place >> 16) * kTile + own_rank() * kConsumers * kStrip,
                  .left = int(place & 0xffff) * kTile};
    if (job.group < 0) return;
    ptx::fence_for_async_reads();  // Or the release could overtake the load.
    JobRing::release(ring.stage());
    work(job);
  }
}

}  // namespace tilehound::ragged
