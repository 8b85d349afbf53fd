// The textbook GEMM, as a family from outside: a thread for each element of D, and tiles in shared memory.
//
//   tilehound tune 256x256x256 --family examples/family
//
// gemm/launch.h is the contract. Config has the problem's `kind`, and the knobs of family.json.
#pragma once

#include "gemm/epilogue.cuh"
#include "gemm/schedule.cuh"

namespace tilehound::tiled {

constexpr GemmKind kKind = Config::kind;
constexpr int kSide = Config::side;
constexpr int kDepth = Config::depth;
constexpr GemmLaunch kLaunch{
    .kind = kKind, .threads = kSide * kSide, .tile_m = kSide, .tile_n = kSide, .tile_k = kDepth};

// Rows of A, or columns of B, from `first` on. The extra column keeps threads off one another's banks.
using Tile = float[kSide][kDepth + 1];

template <bool kKMajor>
__device__ void load(Tile& tile, const void* matrix, i64 start, i64 stride, int first, int extent,
                     int first_k, int k_extent) {
  for (int i = threadIdx.x; i < kSide * kDepth; i += kLaunch.threads) {
    const int line = first + i / kDepth;
    const int k = first_k + i % kDepth;
    const i64 index = start + (kKMajor ? line * stride + k : k * stride + line);
    tile[i / kDepth][i % kDepth] =
        line < extent && k < k_extent ? ptx::load_element<kKind.in>(matrix, index) : 0;
  }
}

extern "C" __device__ const GemmLaunch tilehound_launch = kLaunch;

extern "C" __global__ void __launch_bounds__(kLaunch.threads) tilehound_kernel(GemmParams params) {
  __shared__ Tile a;
  __shared__ Tile b;
  const int row = threadIdx.x / kSide;
  const int column = threadIdx.x % kSide;

  Scheduler<kLaunch>::for_each_job(params.schedule, [&](Job job) {
    float sum = 0;
    for (int k = 0; k < params.k; k += kDepth) {
      load<kKind.a_k_major>(a, params.a, job.batch * params.stride_a, params.lda, job.m, params.m, k,
                            params.k);
      load<kKind.b_k_major>(b, params.b, job.batch * params.stride_b, params.ldb, job.n, params.n, k,
                            params.k);
      __syncthreads();
      for (int i = 0; i < kDepth; ++i) sum += a[row][i] * b[column][i];
      __syncthreads();
    }
    const Epilogue epilogue{params, job.batch};
    epilogue.store(epilogue.finish(sum, job.m + row, job.n + column), job.m + row, job.n + column);
  });
}

}  // namespace tilehound::tiled
