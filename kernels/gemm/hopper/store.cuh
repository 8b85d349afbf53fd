// The ways of a finished tile into D: straight from registers, or through shared memory and TMA.
#pragma once

#include "gemm/hopper/accumulator.cuh"
#include "ptx/barrier.cuh"
#include "ptx/shared.cuh"

namespace tilehound::hopper {

// Applies the epilogue to kCount quads from `first` on, and calls use(destination, i, values) for the i-th.
template <int kCount, class Use>
__device__ __forceinline__ void finish_quads(const Accumulator& sum, int first, const Destination& tile,
                                             Use use) {
  constexpr int kGroup = 4;  // Quads whose loads of C are in flight together.
  constexpr bool kNeedsAddresses = Config::store == kStoreDirect || Config::kind.reads_c || Config::kind.bias;
#pragma unroll
  for (int group = 0; group < kCount; group += kGroup) {
    const Destination destination = kNeedsAddresses ? tile.afresh() : tile;
    float4 values[kGroup];
#pragma unroll
    for (int i = group; i < group + kGroup; ++i) {
      if (i < kCount) values[i - group] = destination.finish(place_of(0, first + i), sum.quad(first + i));
    }
#pragma unroll
    for (int i = group; i < group + kGroup; ++i) {
      if (i < kCount) use(destination, i, values[i - group]);
    }
  }
}

// The shortest way, and the only one for any type and alignment.
__device__ __forceinline__ void store_from_registers(const Accumulator& sum, const Destination& tile) {
  finish_quads<kQuads>(sum, 0, tile, [](const Destination& destination, int quad, float4 values) {
    destination.store(place_of(0, quad), values);
  });
}

// A consumer's rows leave in chunks of 64 rows, through two buffers that take turns. Deferred, the rounded
// tile waits in registers, and one chunk leaves during each step of the next tile.
class StagedStore {
  static constexpr int kChunkColumns = kPlan.chunk_columns;
  static constexpr int kChunkGroups = kChunkColumns / 16;  // A group is two quads: one stmatrix.
  static constexpr int kBlockChunks = ceil_div(kPlan.columns, kChunkColumns);
  static constexpr int kChunks = kPlan.row_blocks * kBlockChunks;
  static constexpr int kBoxColumns = kPlan.box_columns;
  static constexpr int kBoxBytes = 2 * kWgmmaRows * kBoxColumns;

  struct Chunk {
    u32 groups[kChunkGroups][4];
  };

 public:
  __device__ StagedStore(const GemmMaps& maps, int warp) : map_(&maps.d), warp_(warp) {}

  // Finds the job's place now, while the operands are on their way, and not after the last product.
  static __device__ __forceinline__ void prepare(Job& job) {
    asm volatile("" : "+r"(job.m), "+r"(job.n), "+r"(job.batch));
  }

  __device__ __forceinline__ void store(const Accumulator& sum, const Destination& destination,
                                        const Job& job) {
    job_ = job;
    next_ = 0;
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      round(chunks_[chunk], sum, chunk, destination);
      if constexpr (Config::store == kStoreStaged) {
        fill_buffer(true, chunk);
        send_buffer();
      }
    }
  }

  __device__ __forceinline__ void store_one_deferred() {
    if (Config::store == kStoreDeferred && next_ < kChunks) {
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

  __device__ u32 buffer() const {
    return shared_address(kPlan.output_offset + (warp_ / 4 * 2 + turn_) * kPlan.chunk_bytes);
  }

  __device__ __forceinline__ void round(Chunk& rounded, const Accumulator& sum, int chunk,
                                        const Destination& tile) const {
    constexpr int kChunkQuads = 2 * kChunkGroups;
    const int first = chunk / kBlockChunks * kBlockQuads + chunk % kBlockChunks * kChunkQuads;
    const auto keep = [&](const Destination&, int i, float4 values) {
      rounded.groups[i / 2][i % 2 * 2] = ptx::narrow_pair<Config::kind.out>(values.x, values.y);
      rounded.groups[i / 2][i % 2 * 2 + 1] = ptx::narrow_pair<Config::kind.out>(values.z, values.w);
    };
    if (chunk % kBlockChunks + 1 < kBlockChunks) {
      finish_quads<kChunkQuads>(sum, first, tile, keep);
    } else {
      finish_quads<kBlockQuads - (kBlockChunks - 1) * kChunkQuads>(sum, first, tile, keep);
    }
  }

  // Writes the chunk as swizzled boxes of D, which with swapped operands are its transpose.
  __device__ __forceinline__ void fill_buffer(bool enabled, int chunk) const {
    constexpr u32 kRowBytes = 2 * kLaunch.d_box.inner;
    const u32 lane = lane_index();
    const u32 row = warp_ % 4 * 16 + lane / 8 % 2 * 8;
#pragma unroll
    for (int group = 0; group < kChunkGroups; ++group) {
      if (chunk % kBlockChunks * kChunkColumns + group * 16 >= kPlan.columns) break;
      const u32 column = group * 16 + lane / 16 * 8;
      const u32 offset = Config::swap ? (column + lane % 8) * kRowBytes + 2 * row
                                      : group * 16 / kBoxColumns * kBoxBytes + (row + lane % 8) * kRowBytes +
                                            2 * (column % kBoxColumns);
      const u32 swizzled = offset ^ (offset >> 3 & (kRowBytes - 16));
      ptx::store_matrices<bool{Config::swap}>(enabled, buffer() + swizzled, chunks_[chunk].groups[group]);
    }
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
    if (is_sender()) {
      const int row = warp_ % kTileWarps / 4 * kConsumerRows + next_ / kBlockChunks * kWgmmaRows;
#pragma unroll
      for (int box = 0; box < kChunkColumns / kBoxColumns; ++box) {
        const int column = next_ % kBlockChunks * kChunkColumns + box * kBoxColumns;
        if (box > 0 && column >= kPlan.columns) break;
        const Place corner = Place{job_.m, job_.n} + from_wgmma(row, column);
        ptx::store_box<eviction_of(kEvictD)>(map_, {corner.n, corner.m, job_.batch},
                                             buffer() + box * kBoxBytes);
      }
      ptx::commit_stores();
    }
    turn_ ^= 1;
    ++next_;
  }

  const TensorMap* map_;
  int warp_;
  // Never read before the first tile, but left undefined they lead the assembler to mix up two tiles' jobs.
  Chunk chunks_[kChunks]{};
  Job job_{};
  u32 next_ = kChunks;
  u32 turn_ = 0;
};

}  // namespace tilehound::hopper
