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
      for (int j = 0; Residual::kStaged && j < kFragmentValues; ++j) terms.c[j] = c.bits(i, j);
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

// The tile's chunk number `chunk`, in D's type. `values` comes with the chunk of C, if that is staged.
__device__ __forceinline__ void round_chunk(Chunk& values, const Accumulator& sum, int chunk,
                                            const Destination& tile, const TileTerms& terms) {
  constexpr int kWhole = Chunk::kFragmentsInChunk;
  const int first = chunk / Chunk::kInBlock * kBlockFragments + chunk % Chunk::kInBlock * kWhole;
  const auto keep = [&](const Destination&, int i, float4 fragment) { values.set(i, fragment); };
  if (chunk % Chunk::kInBlock + 1 < Chunk::kInBlock) {
    finish_fragments<kWhole>(sum, first, tile, terms, values, keep);
  } else {
    finish_fragments<kBlockFragments - (Chunk::kInBlock - 1) * kWhole>(sum, first, tile, terms, values, keep);
  }
}

// A consumer's buffers in shared memory, from which TMA takes its rows in chunks of 64.
class Staging {
 public:
  __device__ Staging(const GemmParams& params, const GemmMaps& maps, int warp)
      : params_(params), map_(&maps.d), warp_(warp) {}

  // Finds the job's place now, while the operands are on their way, and not after the last product.
  static __device__ __forceinline__ void prepare(Job& job) {
    asm volatile("" : "+r"(job.m), "+r"(job.n), "+r"(job.batch));
  }

 protected:
  static constexpr int kChunks = Chunk::kInTile;

  __device__ u32 buffer(u32 index) const {
    return shared_address(kPlan.output_offset +
                          (warp_ / 4 * kPlan.chunk_buffers + index) * kPlan.chunk_bytes);
  }

  // The others know of it once they have passed sync_warpgroup().
  __device__ __forceinline__ void wait_for_reads() const {
    if (is_sender()) ptx::wait_for_store_reads();
  }

  __device__ __forceinline__ void sync_warpgroup() const {
    if (Config::consumers == 1 || warp_ < 4) {
      ptx::sync_group<kChunkFilled, kWarpgroupThreads>();
    } else if (Config::consumers == 2 || warp_ < 8) {
      ptx::sync_group<kChunkFilled + 1, kWarpgroupThreads>();
    } else {
      ptx::sync_group<kChunkFilled + 2, kWarpgroupThreads>();
    }
  }

  // Sends the next chunk from the buffer number `index`, which the whole warpgroup has filled.
  __device__ __forceinline__ void send_next(u32 index) {
    const int consumer = warp_ % kTileWarps / 4;
    if constexpr (Config::kind.grouped) {
      Chunk::for_each_box(job_, consumer, next_, [&](ptx::Corner corner, u32 offset) {
        if (ends_group(corner)) store_box_of_group(params_, job_.group_end, corner, buffer(index) + offset);
      });
    }
    if (is_sender()) {
      Chunk::for_each_box(job_, consumer, next_, [&](ptx::Corner corner, u32 offset) {
        if (!ends_group(corner)) ptx::store_box<eviction_of(kEvictD)>(map_, corner, buffer(index) + offset);
      });
      ptx::commit_stores();
    }
    ++next_;
  }

  const GemmParams& params_;
  const TensorMap* map_;
  int warp_;
  Job job_{};
  u32 next_ = kChunks;

 private:
  __device__ bool is_sender() const { return threadIdx.x % kWarpgroupThreads == 0; }

  __device__ bool ends_group(ptx::Corner corner) const {
    return Config::kind.grouped && corner.outer + kLaunch.d_box.outer > job_.group_end;
  }
};

// Through two buffers that take turns. Deferred, the rounded tile waits in registers, and one chunk leaves
// during each step of the next tile.
class StagedStore : public Staging {
 public:
  using Staging::Staging;

  __device__ __forceinline__ Accumulator& accumulator(Accumulator& fresh) { return fresh; }

  __device__ __forceinline__ void store(const Accumulator& sum, const Destination& destination,
                                        const TileTerms& terms, const Job& job, Pipeline& pipeline) {
    job_ = job;
    next_ = 0;
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      Residual::take(chunks_[chunk], pipeline, chunk, warp_ % kTileWarps);
      round_chunk(chunks_[chunk], sum, chunk, destination, terms);
      Residual::give_back(pipeline, chunk);
      if (Config::store == kStoreStaged && !skips_chunk()) {
        chunks_[chunk].write(true, buffer(turn_), warp_, chunk);
        send_buffer();
      }
    }
  }

  __device__ __forceinline__ void store_one_deferred() {
    if (Config::store == kStoreDeferred && next_ < kChunks && !skips_chunk()) {
      // With a branch for each chunk, the compiler would merge them and index the chunks in local memory.
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk)
        chunks_[chunk].write(chunk == next_, buffer(turn_), warp_, chunk);
      send_buffer();
    }
  }

  __device__ __forceinline__ void store_all_deferred() {
    while (Config::store == kStoreDeferred && next_ < kChunks) store_one_deferred();
  }

  // TMA reads shared memory, so the block must outlive its stores' reads.
  __device__ __forceinline__ void close() {
    store_all_deferred();
    if (Config::store != kStoreDirect) wait_for_reads();
  }

 private:
  // Passes over the next chunk if a trimmed tile does not reach it.
  __device__ __forceinline__ bool skips_chunk() {
    if (Config::trim == 0 || job_.m + int(next_ % Chunk::kInBlock) * Chunk::kColumns < job_.group_end)
      return false;
    ++next_;
    return true;
  }

  __device__ __forceinline__ void send_buffer() {
    ptx::fence_for_async_reads();
    // Past the barrier this buffer is complete, and the other one is free to be filled.
    wait_for_reads();
    sync_warpgroup();
    send_next(turn_);
    turn_ ^= 1;
  }

  // Never read before the first tile, but left undefined they lead the assembler to mix up two tiles' jobs.
  Chunk chunks_[kChunks]{};
  u32 turn_ = 0;
};

// Through a buffer for each chunk, for FP8 whose products go into partial sums. A finished tile stays in its
// accumulators until the next tile's first products run, and then one chunk leaves during each step.
class BufferedStore : public Staging {
 public:
  using Staging::Staging;

  __device__ __forceinline__ Accumulator& accumulator(Accumulator&) { return sum_; }

  __device__ __forceinline__ void hold(const TileTerms& terms, const Job& job) {
    terms_ = terms;
    job_ = job;
    holds_ = true;
  }

  // Moves the accumulators into the buffers, in order and in kShares calls. It has no branch, so that it can
  // lie between products: without a tile, it fills buffers that are not sent.
  template <int kShares>
  __device__ __forceinline__ void vacate(int share) {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      if (chunk * kShares / kChunks != share) continue;
      Chunk values;
      round_chunk(values, sum_, chunk, Destination(params_, {}, 0), terms_);
      values.write(true, buffer(chunk), warp_, chunk);
    }
    if (share + 1 < kShares) return;
    next_ = holds_ ? 0 : kChunks;
    holds_ = false;
  }

  __device__ __forceinline__ void store_one_deferred() {
    if (next_ == 0) {
      ptx::fence_for_async_reads();
      sync_warpgroup();
    }
    if (next_ < kChunks) send_next(next_);
  }

  // Leaves the buffers free.
  __device__ __forceinline__ void store_all_deferred() {
#pragma unroll 1
    while (next_ < kChunks) store_one_deferred();
    wait_for_reads();
    sync_warpgroup();
  }

  __device__ __forceinline__ void close() {
    if (!holds_) return;
    vacate<1>(0);
    store_all_deferred();
  }

 private:
  Accumulator sum_{};
  TileTerms terms_{};
  bool holds_ = false;
};

constexpr bool kBuffers = Config::store == kStoreBuffered;

template <bool kBuffered>
struct OutputFor {
  using Type = StagedStore;
};
template <>
struct OutputFor<true> {
  using Type = BufferedStore;
};

}  // namespace tilehound::hopper
