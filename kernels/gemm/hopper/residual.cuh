// Where D leaves through TMA, C comes in through it: as a few more steps of the ring, after a job's last. So
// it needs no shared memory of its own, and is on its way while the last products run.
#pragma once

#include "gemm/hopper/chunks.cuh"
#include "gemm/hopper/pipeline.cuh"

namespace tilehound::hopper {

// A stage holds the next few chunks of every consumer of the tile.
class Residual {
  static constexpr int kConsumers = kTileWarps / 4;
  static constexpr int kInStage = kPlan.c_chunks_in_stage;

 public:
  static constexpr bool kStaged = kPlan.c_source == kCStaged;

  // A part of a tile has no epilogue.
  static __device__ int steps(const Job& job) {
    return Tiles::kCutsTiles && job.slot >= 0 ? 0 : kPlan.c_steps;
  }

  // All blocks reach their tiles' ends together, and DRAM may not then deliver C in the ring's time. But a
  // prefetch holds up the loads behind it, which costs a single wave more than it saves.
  template <class MapsWithC>
  static __device__ __forceinline__ void prefetch(const MapsWithC& maps, const Job& job, int step) {
    if constexpr (kStaged && Config::lead > 0) {
      if (step != max(job.steps - Config::lead, Config::stages) || steps(job) == 0) return;
#pragma unroll 1
      for (int i = 0; i < kConsumers * Chunk::kInTile; ++i) {
        Chunk::for_each_box(job, i % kConsumers, i / kConsumers, [&](ptx::Corner corner, u32) {
          ptx::prefetch_box<ptx::Eviction::kNormal>(&maps.c, corner);
        });
      }
    }
  }

  template <class MapsWithC>
  static __device__ __forceinline__ void load(Pipeline& pipeline, const MapsWithC& maps,
                                              const GemmParams& params, Job job) {
    if constexpr (kStaged) {
      if (steps(job) == 0) return;
      if (params.stride_c == 0) job.batch = 0;
#pragma unroll 1
      for (int first = 0; first < Chunk::kInTile; first += kInStage, pipeline.advance()) {
        const int count = min(kInStage, Chunk::kInTile - first);
        int columns = 0;
        for (int i = 0; i < count; ++i) columns += Chunk::columns(first + i);
        const u32 barrier = pipeline.acquire(size_of(Config::kind.out) * kConsumers * Chunk::kRows * columns);
#pragma unroll 1
        for (int i = 0; i < kConsumers * count; ++i) {
          Chunk::for_each_box(job, i % kConsumers, first + i / kConsumers,
                              [&](ptx::Corner corner, u32 offset) {
                                const u32 box = pipeline.stage_address() + i * kPlan.chunk_bytes + offset;
                                ptx::load_box<ptx::Eviction::kFirst>(box, &maps.c, corner, barrier);
                              });
        }
      }
    }
  }

  // The other producers load nothing, but a stage's barrier counts them.
  static __device__ __forceinline__ void pass(Pipeline& pipeline, const Job& job) {
#pragma unroll 1
    for (int step = 0; step < steps(job); ++step, pipeline.advance()) pipeline.acquire(0);
  }

  // Loads land in any order. Were C still on its way at a change of turns, the other consumer would find the
  // stage's barrier two laps behind its own step, which parity cannot tell from that step having landed.
  static __device__ __forceinline__ void await(Pipeline pipeline, int steps) {
    if constexpr (kStaged && Config::turns) {
#pragma unroll 1
      for (int step = 0; step < steps; ++step, pipeline.advance()) pipeline.wait_until_full();
    }
  }

  // A consumer takes its chunks in order, and gives each back once it has used it.
  static __device__ __forceinline__ void take(Chunk& c, const Pipeline& pipeline, int chunk, int tile_warp) {
    if constexpr (kStaged) {
      if (chunk % kInStage == 0) pipeline.wait_until_full();
      const u32 start =
          pipeline.stage_address() + (chunk % kInStage * kConsumers + tile_warp / 4) * kPlan.chunk_bytes;
      c.read(start, tile_warp, chunk);
    }
  }

  static __device__ __forceinline__ void give_back(Pipeline& pipeline, int chunk) {
    if (!kStaged || ((chunk + 1) % kInStage != 0 && chunk + 1 < Chunk::kInTile)) return;
    // TMA will overwrite what ldmatrix has read.
    ptx::fence_for_async_reads();
    __syncwarp();
    release_stage(pipeline.stage());
    pipeline.advance();
  }
};

}  // namespace tilehound::hopper
