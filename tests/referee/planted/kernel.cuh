// The plainest GEMM, a thread for each element of D, with one flaw planted in it.
#pragma once

#include "flaws.h"
#include "gemm/epilogue.cuh"
#include "gemm/schedule.cuh"
#include "ptx/grid.cuh"
#include "ptx/timer.cuh"

namespace tilehound::planted {

constexpr int kTile = 16;
constexpr int kMaxBlocks = 1024;  // That remember anything.
constexpr GemmKind kKind = Config::kind;
constexpr GemmLaunch kLaunch{.kind = kKind,
                             .threads = kTile * kTile,
                             .tile_m = kTile,
                             .tile_n = kTile,
                             .tile_k = kTile,
                             .dependent_launch = Config::compute >= 90};

constexpr bool has(Flaw flaw) { return Config::flaw == static_cast<int>(flaw); }

// What a block keeps from one call to the next.
struct Memory {
  const void* b;
  int m;
  int calls;
};
__device__ Memory memories[kMaxBlocks];
__device__ float cached_b[kN * kK];

__device__ inline Memory recall_and_update(const GemmParams& params) {
  Memory& memory = memories[blockIdx.x % kMaxBlocks];
  const Memory before = memory;
  __syncthreads();
  if (threadIdx.x == 0) memory = {params.b, params.m, before.calls + 1};
  return before;
}

__device__ inline void spin(u64 nanoseconds) {
  for (const u64 start = ptx::nanoseconds(); ptx::nanoseconds() - start < nanoseconds;) {
  }
}

// Five bits of fraction, which is fewer than either 16-bit type has.
__device__ inline float coarse(float value) {
  return __uint_as_float((__float_as_uint(value) + 0x20000) & ~0x3ffffU);
}

__device__ inline float dot(const GemmParams& params, i64 batch, int row, int column, bool repeated) {
  const int end = has(Flaw::kSkipsLastStep) ? (params.k - 1) / kTile * kTile : params.k;
  float sum = 0;
  for (int k = 0; k < end; ++k) {
    const i64 a_index = kKind.a_k_major ? row * params.lda + k : k * params.lda + row;
    const i64 b_index = kKind.b_k_major ? column * params.ldb + k : k * params.ldb + column;
    float a = ptx::load_element<kKind.in>(params.a, batch * params.stride_a + a_index);
    float b = ptx::load_element<kKind.in>(params.b, batch * params.stride_b + b_index);
    if (has(Flaw::kRoundsInputs)) a = coarse(a);
    if (has(Flaw::kCachesB)) {
      float& cached = cached_b[b_index % (kN * kK)];
      if (repeated) b = cached;
      cached = b;
    }
    sum += a * b;
    if (has(Flaw::kAccumulatesInF16)) sum = ptx::widen<Dtype::kF16>(ptx::narrow<Dtype::kF16>(sum));
  }
  return has(Flaw::kIgnoresAlpha) ? sum / params.alpha : sum;
}

__device__ inline void trespass(const GemmParams& params) {
  if (has(Flaw::kWritesPastD)) ptx::store_element<kKind.out>(params.d, params.m * params.ldd, 0);
  if (has(Flaw::kWritesBeforeD)) ptx::store_element<kKind.out>(params.d, -1, 0);
  if (has(Flaw::kWritesIntoA)) ptx::store_element<kKind.in>(const_cast<void*>(params.a), 5, 0);
  if (has(Flaw::kWritesPastScratch)) params.scratch[0] = 0;  // It asked for none.
  if (has(Flaw::kFaults)) __trap();
  if (has(Flaw::kSlow)) spin(30'000);
  // Only once, so that it ends by itself even if nobody stops it.
  if (has(Flaw::kSpins) && memories[0].calls++ == 0) spin(kSpinMilliseconds * 1'000'000ULL);
}

__device__ inline void compute_tile(const GemmParams& params, Job job) {
  bool repeated = false;
  if (has(Flaw::kSkipsRepeatedPointers) || has(Flaw::kCachesB) || has(Flaw::kRightAtFirst)) {
    const Memory memory = recall_and_update(params);
    repeated = memory.b == params.b && memory.m == params.m;
    if (has(Flaw::kSkipsRepeatedPointers) && repeated) return;
    if (has(Flaw::kRightAtFirst) && memory.calls >= 20) return;
  }

  const int row = job.m + threadIdx.x / kTile;
  const int column = job.n + threadIdx.x % kTile;
  const int rows = has(Flaw::kRightForOneM) ? kM : params.m - has(Flaw::kSkipsLastRow);
  if (row >= rows || column >= params.n - has(Flaw::kSkipsLastColumn)) return;

  const Epilogue epilogue{params, job.batch};
  const i64 index = epilogue.d_index(row, column);
  float value = epilogue.finish(dot(params, job.batch, row, column, repeated), row, column);
  if (has(Flaw::kReadsD)) value += params.beta * ptx::load_element<kKind.out>(params.d, index);
  ptx::store_element<kKind.out>(params.d, index, value);
}

extern "C" __device__ const GemmLaunch tilehound_launch = kLaunch;

extern "C" __global__ void __launch_bounds__(kTile* kTile) tilehound_kernel(GemmParams params) {
  if (has(Flaw::kLetsNextStartFirst)) ptx::let_next_kernel_start();
  if (!has(Flaw::kDoesNotWait)) ptx::wait_for_previous_kernel();
  if (has(Flaw::kDoesNothing)) return;
  Scheduler<kLaunch>::for_each_job(params.schedule, [&](Job job) { compute_tile(params, job); });
  if (blockIdx.x == 0 && threadIdx.x == 0) trespass(params);
}

}  // namespace tilehound::planted
