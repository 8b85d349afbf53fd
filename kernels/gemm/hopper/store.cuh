// The ways of a finished tile into D: straight from registers, or through shared memory and TMA.
#pragma once

#include "gemm/hopper/residual.cuh"
#include "gemm/hopper/terms.cuh"
#include "ptx/barrier.cuh"
#include "ptx/shared.cuh"

namespace tilehound::hopper {

// Applies the epilogue to kCount fragments from `first` on, and calls use(destination, i, values) for the
// i-th. `c` is their chunk of a staged C.
template <int kCount, class Use>
__device__ __forceinline__ void finish_fragments(const Accumulator& sum, int first, const Destination& tile,
                                                 const TileTerms& tile_terms, Chunk& c, Use use) {
  constexpr int kGroup = 4;  // Fragments whose loads of C are in flight together.
#pragma unroll
  for (int group = 0; group < kCount; group += kGroup) {
    const Destination destination = Config::store == kStoreDirect ? tile.afresh() : tile;
    float4 values[kGroup];
#pragma unroll
    for (int i = group; i < group + kGroup; ++i) {
      if (i >= kCount) break;
      FragmentTerms terms = tile_terms.of_fragment(first + i, destination);
#pragma unroll
      for (int j = 0; Residual::kStaged && j < kFragmentValues; ++j)
        terms.c[j] = c.pair(i, j / 2) >> j % 2 * 16;
      values[i - group] = destination.finish(terms, sum.fragment(first + i));
    }
#pragma unroll
    for (int i = group; i < group + kGroup; ++i) {
      if (i < kCount) use(destination, i, values[i - group]);
    }
  }
}

// The shortest way, and the only one for any type and alignment.
__device__ __forceinline__ void store_from_registers(const Accumulator& sum, const Destination& tile,
                                                     const TileTerms& terms) {
  Chunk unused;
  finish_fragments<kFragments>(sum, 0, tile, terms, unused,
                               [](const Destination& destination, int fragment, float4 values) {
                                 destination.store(place_of(0, fragment), values);
                               });
}

// A consumer's rows leave in chunks of 64 rows, through two buffers that take turns. Deferred, the rounded
// tile waits in registers, and one chunk leaves during each step of the next tile.
class StagedStore {
  static constexpr int kChunks = Chunk::kInTile;

 public:
  __device__ StagedStore(const GemmParams& params, const GemmMaps& maps, int warp)
      : params_(params), map_(&maps.d), warp_(warp) {}

  // Finds the job's place now, while the operands are on their way, and not after the last product.
  static __device__ __forceinline__ void prepare(Job& job) {
    asm volatile("" : "+r"(job.m), "+r"(job.n), "+r"(job.batch));
  }

  __device__ __forceinline__ void store(const Accumulator& sum, const Destination& destination,
                                        const TileTerms& terms, const Job& job, Pipeline& pipeline) {
    job_ = job;
    next_ = 0;
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      Residual::take(chunks_[chunk], pipeline, chunk, warp_ % kTileWarps);
      round(chunks_[chunk], sum, chunk, destination, terms);
      Residual::give_back(pipeline, chunk);
      if (Config::store == kStoreStaged && !skips_chunk()) {
        fill_buffer(true, chunk);
        send_buffer();
      }
    }
  }

  __device__ __forceinline__ void store_one_deferred() {
    if (Config::store == kStoreDeferred && next_ < kChunks && !skips_chunk()) {
      // With a branch for each chunk, the compiler would merge them and index the chunks in local memory.
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) fill_buffer(chunk == next_, chunk);
      send_buffer();
    }
  }

  __device__ __forceinline__ void store_all_deferred() {
    while (Config::store == kStoreDeferred && next_ < kChunks) store_one_deferred();
  }

  // TMA reads shared memory, so the block must outlive its stores' reads.
  __device__ __forceinline__ void close() {
    store_all_deferred();
    if (Config::store != kStoreDirect && is_sender()) ptx::wait_for_store_reads();
  }

 private:
  __device__ bool is_sender() const { return threadIdx.x % kWarpgroupThreads == 0; }

  // Passes over the next chunk if a trimmed tile does not reach it.
  __device__ __forceinline__ bool skips_chunk() {
    if (Config::trim == 0 || job_.m + int(next_ % Chunk::kInBlock) * Chunk::kColumns < job_.group_end)
      return false;
    ++next_;
    return true;
  }

  __device__ u32 buffer() const {
    return shared_address(kPlan.output_offset + (warp_ / 4 * 2 + turn_) * kPlan.chunk_bytes);
  }

  // `values` comes with the chunk of C, if that is staged.
  __device__ __forceinline__ void round(Chunk& values, const Accumulator& sum, int chunk,
                                        const Destination& tile, const TileTerms& terms) const {
    constexpr int kChunkFragments = 8 * Chunk::kGroups / kFragmentValues;
    const int first = chunk / Chunk::kInBlock * kBlockFragments + chunk % Chunk::kInBlock * kChunkFragments;
    const auto keep = [&](const Destination&, int i, float4 fragment) {
      values.pair(i, 0) = ptx::narrow_pair<Config::kind.out>(fragment.x, fragment.y);
      if constexpr (!kGated) values.pair(i, 1) = ptx::narrow_pair<Config::kind.out>(fragment.z, fragment.w);
    };
    if (chunk % Chunk::kInBlock + 1 < Chunk::kInBlock) {
      finish_fragments<kChunkFragments>(sum, first, tile, terms, values, keep);
    } else {
      finish_fragments<kBlockFragments - (Chunk::kInBlock - 1) * kChunkFragments>(sum, first, tile, terms,
                                                                                  values, keep);
    }
  }

  __device__ __forceinline__ void fill_buffer(bool enabled, int chunk) const {
#pragma unroll
    for (int group = 0; group * Chunk::kGroupColumns < Chunk::columns(chunk); ++group) {
      ptx::store_matrices<bool{Config::swap}>(enabled, buffer() + Chunk::group_offset(warp_, group),
                                              chunks_[chunk].groups[group]);
    }
  }

  __device__ bool ends_group(ptx::Corner corner) const {
    return Config::kind.grouped && corner.outer + kLaunch.d_box.outer > job_.group_end;
  }

  __device__ __forceinline__ void send_buffer() {
    ptx::fence_for_async_reads();
    // Past the barrier this buffer is complete, and the other one is free to be filled.
    if (is_sender()) ptx::wait_for_store_reads();
    if (Config::consumers == 1 || warp_ < 4) {
      ptx::sync_group<kChunkFilled, kWarpgroupThreads>();
    } else if (Config::consumers == 2 || warp_ < 8) {
      ptx::sync_group<kChunkFilled + 1, kWarpgroupThreads>();
    } else {
      ptx::sync_group<kChunkFilled + 2, kWarpgroupThreads>();
    }
    const int consumer = warp_ % kTileWarps / 4;
    if constexpr (Config::kind.grouped) {
      Chunk::for_each_box(job_, consumer, next_, [&](ptx::Corner corner, u32 offset) {
        if (ends_group(corner)) store_box_of_group(params_, job_.group_end, corner, buffer() + offset);
      });
    }
    if (is_sender()) {
      Chunk::for_each_box(job_, consumer, next_, [&](ptx::Corner corner, u32 offset) {
        if (!ends_group(corner)) ptx::store_box<eviction_of(kEvictD)>(map_, corner, buffer() + offset);
      });
      ptx::commit_stores();
    }
    turn_ ^= 1;
    ++next_;
  }

  const GemmParams& params_;
  const TensorMap* map_;
  int warp_;
  // Never read before the first tile, but left undefined they lead the assembler to mix up two tiles' jobs.
  Chunk chunks_[kChunks]{};
  Job job_{};
  u32 next_ = kChunks;
  u32 turn_ = 0;
};

}  // namespace tilehound::hopper
