// The producers of a paged kernel. They are whole warps, because finding the jobs takes all lanes.
#pragma once

#include "attention/flash/load.cuh"
#include "attention/flash/store.cuh"
#include "attention/flash/widen.cuh"

namespace tilehound::flash {

// Lengths and page numbers are a chain of misses before the first load. The blocks share the work of fetching
// the start of every row of the table.
__device__ __forceinline__ void prefetch_tables(const AttentionParams& params) {
  constexpr u32 kLineEntries = 32;
  const u32 index = blockIdx.x * kLanes + lane_index();
  const u32 batch = params.batch;
  if (index * kLineEntries < batch) {
    ptx::prefetch_line(params.query_starts + index * kLineEntries);
    ptx::prefetch_line(params.cache.lengths + index * kLineEntries);
  }
  const u32 entry = index / batch * kLineEntries;
  if (entry < params.paged_schedule.page_size.quotient(params.total_keys))
    ptx::prefetch_line(params.cache.table + index % batch * params.cache.table_stride + entry);
  __syncwarp();
}

// Lane i has the corner of the tile's box i. The loaders of a cluster take the boxes in turn, and each
// expects an equal part of its block's bytes, whoever brings them.
__device__ __forceinline__ void load_boxes(LoadRing& ring, const TensorMap* map, Corner corner,
                                           u32 box_tokens, u32 loader) {
  ring.wait_until_empty();
  if (ptx::elect_one()) ptx::arrive_and_expect(ring.full_barrier(), kLoadedBytes / kPageLoaders);
#pragma unroll 1
  for (u32 box = block_rank() * kPageLoaders + loader; box * box_tokens < Config::tile_keys;
       box += Config::cluster * kPageLoaders) {
    const auto of_box = [&](int own) { return __shfl_sync(~0U, own, box); };
    const Corner at{0, corner.y, of_box(corner.z), of_box(corner.w), of_box(corner.v)};
    if (ptx::elect_one()) load_rows(ring, box * box_tokens, map, at);
  }
  ring.advance();
}

// Each lane reads the page number of one box, a step ahead. A box reads as zeros before the window, from the
// sequence's end on, and all through if its page does not exist.
__device__ __forceinline__ void load_pages(const AttentionParams& params, const AttentionMaps& maps,
                                           u32 loader) {
  const Divisor& page_size = params.paged_schedule.page_size;
  const int box_tokens = params.paged_schedule.box_tokens;
  const int own_row = lane_index() * box_tokens;
  LoadRing ring;
  Corner values{0, -1, 0, 0, 0};  // No head is negative.
  PagedJobs::for_each_job(params, cluster_index(), [&](const Job& job) {
    const int* table = params.cache.table + job.sequence * params.cache.table_stride;
    const auto page_of = [&](int key) {
      return own_row < Config::tile_keys && key < job.keys ? table[page_size.quotient(key)] : -1;
    };
    const int head = params.schedule.group.quotient(job.head);
    const int window_start = job.token + job.shift - params.mask.before;
    int key = job.first_key + own_row;
    int page = page_of(key);
#pragma unroll 1
    for (int step = job.steps; step > 0; --step, key += Config::tile_keys) {
      const int next_page = page_of(key + Config::tile_keys);
      const int slot = attention::remainder(key, page_size);
      const bool exists = u32(page) < u32(params.cache.pages);
      const int early = window_start - key;
      const int bound = early > 0 ? kRaggedEnd + early : min(job.keys - key, box_tokens);
      const Corner box{0, head, slot, exists ? page : 0, slot + (exists ? bound : 0)};
      load_boxes(ring, &maps.k, by_offset(box, params.k_strides), box_tokens, loader);
      if constexpr (kFewRows) values = by_offset(box, params.v_strides);  // Their V does not lag behind K.
      if (values.y >= 0) load_boxes(ring, &maps.v, values, box_tokens, loader);
      if constexpr (!kFewRows) values = by_offset(box, params.v_strides);
      page = next_page;
    }
  });
  if (!kFewRows && values.y >= 0) load_boxes(ring, &maps.v, values, box_tokens, loader);
  finish_loading(ring, params);
}

// Sequences without keys, such as those that pad a graph's batch, get their zeros without a job.
__device__ __forceinline__ void clear_empty_sequences(const AttentionParams& params) {
#pragma unroll 1
  for (u32 sequence = blockIdx.x; sequence < params.batch; sequence += gridDim.x) {
    Job job = attention::paged_sequence(params, sequence);
#pragma unroll 1
    for (; job.keys == 0 && job.token < job.queries; ++job.token) {
#pragma unroll 1
      for (job.head = lane_index(); job.head < params.heads; job.head += kLanes) {
        const Row place{job, 0};
        auto* row = reinterpret_cast<uint4*>(static_cast<u16*>(params.o) + place.offset(params.o_strides));
#pragma unroll
        for (int i = 0; i < kHeadSize / 8; ++i) row[i] = {};
        close_row(params, place, kLowestScore, ptx::log2(0), true);
      }
    }
  }
}

__device__ __forceinline__ void load_paged_queries(const AttentionParams& params, const AttentionMaps& maps) {
  u32 number = 0;
  PagedJobs::for_each_job(params, cluster_index(), [&](const Job& job) {
    if (ptx::elect_one()) start_job(params, maps, job, number);
    __syncwarp();
    ++number;
  });
  if (ptx::elect_one()) end_jobs(number);
  __syncwarp();
  clear_empty_sequences(params);
}

// `warp` counts from the first that is no consumer.
__device__ __forceinline__ void produce_from_pages(const AttentionParams& params, const AttentionMaps& maps,
                                                   u32 warp) {
  if (warp < kPageLoaders) {
    load_pages(params, maps, warp);
  } else if (warp == kPageLoaders) {
    load_paged_queries(params, maps);
  } else if (kWidens && warp >= kGroupWarps) {
    widen_tiles(params);
  }
}

}  // namespace tilehound::flash
