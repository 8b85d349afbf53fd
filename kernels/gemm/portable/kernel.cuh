// The portable GEMM, for sm_80 and later: cp.async into a ring of stages, ldmatrix, and mma.sync.
//
// A block does one work tile. All its warps both load and multiply, and meet at one barrier a k-block. With
// loads of 2 bytes and stores of one element it asks nothing of a call's sizes, strides or pointers.
#pragma once

#include "gemm/epilogue.cuh"
#include "gemm/groups.cuh"
#include "gemm/portable/operand.cuh"
#include "gemm/portable/plan.h"
#include "gemm/schedule.cuh"
#include "ptx/grid.cuh"

namespace tilehound::portable {

constexpr Plan kPlan = make_plan(Config{}, Config::kind);
constexpr GemmLaunch kLaunch = make_launch(Config{}, Config::kind);
static_assert(kPlan.warps_fit(), "each warp needs 16 to 64 rows and columns: change `warps` or the tile");
static_assert(!Config::pdl || Config::compute >= 90, "`pdl` needs sm_90 or later");

using Tiles = Scheduler<kLaunch>;
using LoaderA = Loader<kPlan.a, kPlan.threads>;
using LoaderB = Loader<kPlan.b, kPlan.threads>;
using ReaderA = Reader<kPlan.a, Role::kA, kPlan.warp_m>;
using ReaderB = Reader<kPlan.b, Role::kB, kPlan.warp_n>;

constexpr int kWarpM = kPlan.warp_m;
constexpr int kWarpN = kPlan.warp_n;
constexpr int kSlices = Config::tile_k / kFragment;
constexpr int kTileFloats = Config::tile_m * Config::tile_n;

// A warp's part of the tile, as the 16x8 results of mma.
using Accumulators = float[kWarpM / 16][kWarpN / 8][4];

// Where that part begins.
__device__ inline int warp_row() { return threadIdx.x / kWarpSize / (Config::tile_n / kWarpN) * kWarpM; }
__device__ inline int warp_column() { return threadIdx.x / kWarpSize % (Config::tile_n / kWarpN) * kWarpN; }

__device__ __forceinline__ void follow_previous_kernel() {
  if constexpr (Config::pdl) {
    ptx::wait_for_previous_kernel();
    ptx::let_next_kernel_start();
  }
}

// Keeps both rings full. Every k-block is one group of copies, so that a constant number is in flight.
struct Pipeline {
  LoaderA a;
  LoaderB b;

  __device__ __forceinline__ void start() {
#pragma unroll 1
    for (int k_block = 0; k_block < Config::stages - 1; ++k_block) {
      if (k_block < kPlan.a.stages - 1) a.fetch();
      if (k_block < kPlan.b.stages - 1) b.fetch();
      ptx::commit_copies();
    }
  }

  // Afterwards the next k-block is in shared memory, and every warp has read the last of the k-block before.
  __device__ __forceinline__ void await_k_block() {
    a.deposit();
    b.deposit();
    ptx::wait_for_copies<Config::stages - 2>();
    __syncthreads();
  }

  // Once after each await_k_block().
  __device__ __forceinline__ void refill() {
    a.fetch();
    b.fetch();
    ptx::commit_copies();
  }

  // Afterwards shared memory is free for other uses.
  __device__ __forceinline__ void drain() {
    ptx::wait_for_copies<0>();
    __syncthreads();
  }
};

__device__ __forceinline__ Pipeline make_pipeline(const GemmParams& params, const Job& job, u32 rings) {
  const int k_begin = job.first_step * Config::tile_k;
  const int k_end = min(params.k, k_begin + job.steps * Config::tile_k);
  const u16* a = static_cast<const u16*>(params.a) + job.batch * params.stride_a;
  const u16* b = static_cast<const u16*>(params.b) + job.batch * params.stride_b;
  return {
      LoaderA({a, params.lda, job.m, Config::kind.grouped ? job.group_end : params.m, k_begin, k_end}, rings),
      LoaderB({b, params.ldb, job.n, params.n, k_begin, k_end, params.up_shift}, rings + kPlan.a.bytes())};
}

// What a warp multiplies for kFragment of K.
struct Slice {
  ReaderA::Fragments a;
  ReaderB::Fragments b;
};

__device__ __forceinline__ void multiply_slice(Accumulators& acc, const Slice& slice) {
#pragma unroll
  for (int i = 0; i < ReaderA::kCount; ++i) {
#pragma unroll
    for (int j = 0; j < ReaderB::kCount; ++j) {
      ptx::mma<Config::kind.in>(acc[i][2 * j], slice.a[i], slice.b[j][0], slice.b[j][1]);
      ptx::mma<Config::kind.in>(acc[i][2 * j + 1], slice.a[i], slice.b[j][2], slice.b[j][3]);
    }
  }
}

// Fragments are read one slice ahead of their products, across k-blocks too. The barrier therefore comes
// before a k-block's last slice, whose products hide the next k-block's first reads.
__device__ __forceinline__ void multiply(Accumulators& acc, Pipeline& pipeline, int k_blocks, u32 rings) {
  ReaderA reader_a(rings, warp_row());
  ReaderB reader_b(rings + kPlan.a.bytes(), warp_column());
  Slice slices[2];
  const auto read = [&](int slice) {
    reader_a.read(slices[slice % 2].a, slice);
    reader_b.read(slices[slice % 2].b, slice);
  };

  pipeline.start();
  pipeline.await_k_block();
  read(0);
  pipeline.refill();
#pragma unroll 1
  for (int k_block = 0; k_block < k_blocks; ++k_block) {
#pragma unroll
    for (int slice = 0; slice < kSlices - 1; ++slice) {
      read(slice + 1);
      multiply_slice(acc, slices[slice % 2]);
    }
    pipeline.await_k_block();
    pipeline.refill();  // Its addresses need the registers that the next read is about to take.
    reader_a.next_stage();
    reader_b.next_stage();
    read(0);  // After the last k-block this is stale, and unused.
    multiply_slice(acc, slices[(kSlices - 1) % 2]);
  }
  pipeline.drain();
}

// Finishes and stores kCount runs of Config::store values, which are kDown rows and kRight columns apart.
template <int kCount, int kDown, int kRight>
__device__ __forceinline__ void store_runs(const Epilogue& epilogue, float (&runs)[kCount][Config::store],
                                           int row, int column) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
#pragma unroll
    for (int j = 0; j < Config::store; ++j) {
      runs[i][j] = epilogue.finish(runs[i][j], row + i * kDown, column + i * kRight + j);
    }
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if constexpr (Config::store == 2) {
      epilogue.store_pair(runs[i][0], runs[i][Config::store - 1], row + i * kDown, column + i * kRight);
    } else {
      epilogue.store(runs[i][0], row + i * kDown, column + i * kRight);
    }
  }
}

constexpr int kStripStride = kPlan.strip_stride();

__device__ __forceinline__ void write_strip(float* strip, const float (&acc)[kWarpN / 8][4]) {
  const int lane = threadIdx.x % kWarpSize;
  float* own = strip + lane / 4 * kStripStride + lane % 4 * 2;
#pragma unroll
  for (int j = 0; j < kWarpN / 8; ++j) {
    *reinterpret_cast<float2*>(own + 8 * j) = make_float2(acc[j][0], acc[j][1]);
    *reinterpret_cast<float2*>(own + 8 * j + 8 * kStripStride) = make_float2(acc[j][2], acc[j][3]);
  }
}

// To D, where the strip begins at (row, column). Each round has a few passes, whose loads of C overlap; more
// would not fit in the registers beside the accumulators.
__device__ __forceinline__ void store_strip(const Epilogue& epilogue, const float* strip, int row,
                                            int column) {
  constexpr int kWidth = kWarpN < kWarpSize * Config::store ? kWarpN : kWarpSize * Config::store;
  constexpr int kLanesInRow = kWidth / Config::store;
  constexpr int kRowsInPass = kWarpSize / kLanesInRow;
  constexpr int kHeight = kRowsInPass == 1 ? kFragment / 2 : kFragment;
  constexpr int kPasses = kHeight / kRowsInPass;
  constexpr int kRoundsAcross = kWarpN / kWidth;
#pragma unroll 1
  for (int round = 0; round < kRoundsAcross * (kFragment / kHeight); ++round) {
    const int down = round / kRoundsAcross * kHeight + threadIdx.x % kWarpSize / kLanesInRow;
    const int right = round % kRoundsAcross * kWidth + threadIdx.x % kLanesInRow * Config::store;
    float runs[kPasses][Config::store];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
#pragma unroll
      for (int j = 0; j < Config::store; ++j) {
        runs[pass][j] = strip[(down + pass * kRowsInPass) * kStripStride + right + j];
      }
    }
    store_runs<kPasses, kRowsInPass, 0>(epilogue, runs, row + down, column + right);
  }
}

// The same for a gated pair, where the strip has runs of gates and of their ups in turn.
__device__ __forceinline__ void store_gated_strip(const Epilogue& epilogue, const float* strip, int row,
                                                  int column) {
  constexpr int kRun = kGated ? kPlan.b.run : 1;
  constexpr int kWidth = kWarpN / 2;
  const int right = threadIdx.x % kWidth;
  const float* gates = strip + right / kRun * 2 * kRun + right % kRun;
#pragma unroll 2
  for (int down = threadIdx.x % kWarpSize / kWidth; down < kFragment; down += kWarpSize / kWidth) {
    const float* gate = gates + down * kStripStride;
    epilogue.store(epilogue.finish(*gate, row + down, column / 2 + right, gate[kRun]), row + down,
                   column / 2 + right);
  }
}

// To a row-major tile of scratch, where the strip begins at `target`. Only the first `rows` are inside D.
__device__ __forceinline__ void save_strip(float* target, const float* strip, int rows) {
  constexpr int kLanesInRow = kWarpN / 4;
  const int right = threadIdx.x % kLanesInRow * 4;
#pragma unroll
  for (int top = 0; top < kFragment; top += kWarpSize / kLanesInRow) {
    const int down = top + threadIdx.x % kWarpSize / kLanesInRow;
    const float4 acc = *reinterpret_cast<const float4*>(strip + down * kStripStride + right);
    if (down < rows) *reinterpret_cast<float4*>(target + down * Config::tile_n + right) = acc;
  }
}

// mma leaves a warp only 8 neighbours in a row, which is less than a sector of memory. Accumulators therefore
// pass through shared memory, and leave it row by row.
__device__ __forceinline__ void store(const Accumulators& acc, const GemmParams& params, const Job& job,
                                      char* shared) {
  float* strip = reinterpret_cast<float*>(shared) + threadIdx.x / kWarpSize * kPlan.strip_floats();
  const Epilogue epilogue{params, job.batch, job.group_end};
#pragma unroll 1
  for (int top = 0; top < kWarpM; top += kFragment) {
    const int row = warp_row() + top;
    if (job.m + row >= epilogue.rows()) break;
#pragma unroll
    for (int i = 0; i < kWarpM / kFragment; ++i) {
      if (i * kFragment == top) write_strip(strip, acc[i]);  // Registers take only constant indices.
    }
    __syncwarp();
    if (Tiles::kCutsTiles && job.slot >= 0) {
      float* tile = params.scratch + i64{job.slot} * kTileFloats;
      save_strip(tile + row * Config::tile_n + warp_column(), strip, params.m - job.m - row);
    } else if constexpr (kGated) {
      store_gated_strip(epilogue, strip, job.m + row, job.n + warp_column());
    } else {
      store_strip(epilogue, strip, job.m + row, job.n + warp_column());
    }
    __syncwarp();
  }
}

__device__ __forceinline__ void gemm(const GemmParams& params, char* shared) {
  Job job = Tiles::job(params.schedule, Tiles::first_index());
  if constexpr (Config::kind.grouped) {
    follow_previous_kernel();
    if (!GroupWalk<kLaunch>().find(params, Tiles::first_index(), job)) return;
  }
  const u32 rings = __cvta_generic_to_shared(shared);
  Pipeline pipeline = make_pipeline(params, job, rings);
  Accumulators acc = {};

  follow_previous_kernel();  // Nothing above this line touches A, B or D.
  if (params.k > 0) multiply(acc, pipeline, job.steps, rings);
  store(acc, params, job, shared);
}

// Adds up the parts of the tiles that were cut, always in the same order.
__device__ __forceinline__ void finish(const GemmParams& params) {
  constexpr int kFinishLanes = finish_lanes(Config{});
  constexpr u32 kBlocksInTile = kLaunch.finish_blocks > 0 ? kLaunch.finish_blocks : 1;
  const GemmSchedule& schedule = params.schedule;
  const u32 cut_tile = blockIdx.x / kBlocksInTile;
  const u32 element =
      (blockIdx.x % kBlocksInTile * kFinishThreads + threadIdx.x) / kFinishLanes * kFinishElements;
  const Job tile = Tiles::whole_tile(schedule, schedule.whole_jobs + cut_tile, {});
  const int row = tile.m + element / Config::tile_n;
  const int column = tile.n + element % Config::tile_n;
  const Epilogue epilogue{params, tile.batch};

  follow_previous_kernel();
  const bool inside = epilogue.inside(row, column);
  if (!__any_sync(~0U, inside)) return;

  constexpr int kRuns = kFinishElements / Config::store;
  float runs[kRuns][Config::store] = {};
  const float* source = params.scratch + i64{cut_tile} * schedule.parts.value * kTileFloats + element;
  for (u32 first = threadIdx.x % kFinishLanes; first < schedule.parts.value;
       first += kFinishLoads * kFinishLanes) {
    float4 loaded[kFinishLoads];
#pragma unroll
    for (u32 i = 0; i < kFinishLoads; ++i) {
      const u32 part = first + i * kFinishLanes;
      const auto* vector = reinterpret_cast<const float4*>(source + part * kTileFloats);
      loaded[i] = inside && part < schedule.parts.value ? __ldcg(vector) : float4{};
    }
#pragma unroll
    for (const float4& vector : loaded) {
      const float partial[kFinishElements] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
      for (int i = 0; i < kFinishElements; ++i) runs[i / Config::store][i % Config::store] += partial[i];
    }
  }
#pragma unroll
  for (int i = 0; i < kFinishElements; ++i) {
    float& sum = runs[i / Config::store][i % Config::store];
#pragma unroll
    for (int distance = 1; distance < kFinishLanes; distance *= 2) sum += __shfl_xor_sync(~0U, sum, distance);
  }
  if (threadIdx.x % kFinishLanes != 0) return;
  store_runs<kRuns, 0, Config::store>(epilogue, runs, row, column);
}

extern "C" __device__ const GemmLaunch tilehound_launch = kLaunch;

extern "C" __global__ void __launch_bounds__(kPlan.threads, 1)
    tilehound_kernel(const __grid_constant__ GemmParams params) {
  extern __shared__ __align__(128) char shared[];
  gemm(params, shared);
}

extern "C" __global__ void __launch_bounds__(kFinishThreads)
    tilehound_finish(const __grid_constant__ GemmParams params) {
  if constexpr (Tiles::kCutsTiles) finish(params);
}

}  // namespace tilehound::portable
