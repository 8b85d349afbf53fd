// Which accumulators a thread owns, and how it adds a slice of K to them: exactly with FFMA, or with TF32 on
// tensor cores.
#pragma once

#include "gemm/simt/plan.h"
#include "ptx/tf32.cuh"

namespace tilehound::simt {

constexpr Plan kPlan = make_plan(Config{}, Config::kind);
constexpr int kThreadM = Config::thread_m;
constexpr int kThreadN = Config::thread_n;

using Accumulators = float[kThreadM][kThreadN];

// kLanes lanes share a side of a warp's tile by taking runs of kRun neighbours in turn.
template <int kLanes, int kLongestRun, int kCount>
struct Runs {
  static constexpr int kRun = smaller(kLongestRun, kCount);
  struct alignas(4 * kRun) Run {
    float values[kRun];
  };

  // Where a lane's i-th element is: first(lane) + offset(i).
  static __device__ int first(int lane) { return lane * kRun; }
  static __device__ int offset(int i) { return i / kRun * kLanes * kRun + i % kRun; }

  static __device__ __forceinline__ void read(float (&values)[kCount], const float* first) {
#pragma unroll
    for (int i = 0; i < kCount; i += kRun) {
      const Run run = *reinterpret_cast<const Run*>(first + offset(i));
#pragma unroll
      for (int j = 0; j < kRun; ++j) values[i + j] = run.values[j];
    }
  }
};

__device__ inline int lane() { return threadIdx.x % kWarpSize; }
__device__ inline int warp_row() {
  return threadIdx.x / kWarpSize / (Config::tile_n / kPlan.warp_n) * kPlan.warp_m;
}
__device__ inline int warp_column() {
  return threadIdx.x / kWarpSize % (Config::tile_n / kPlan.warp_n) * kPlan.warp_n;
}

// A slice is one column of A and one row of B.
struct CudaCores {
  static constexpr int kDepth = 1;
  using Rows = Runs<4, kVector, kThreadM>;
  using Columns = Runs<8, kVector, kThreadN>;

  // Lanes lie in squares of 2x2. Each then has a neighbour that reads the same address, of A and of B, which
  // halves the time that shared memory takes for a wide read.
  static __device__ int row() { return warp_row() + Rows::first(lane() % 2 + lane() / 16 * 2); }
  static __device__ int column() { return warp_column() + Columns::first(lane() / 2 % 8); }

  // Where this thread's reads begin in a stage.
  static __device__ int a_start() { return row(); }
  static __device__ int b_start() { return column(); }

  float a[kThreadM];
  float b[kThreadN];

  __device__ __forceinline__ void read(const float* tile_a, const float* tile_b, int slice) {
    Rows::read(a, tile_a + slice * kPlan.a.stride);
    Columns::read(b, tile_b + slice * kPlan.b.stride);
  }

  // Back and forth, so that each FFMA can reuse an operand of the one before, and needs only two registers.
  __device__ __forceinline__ void add_to(Accumulators& acc) const {
#pragma unroll
    for (int i = 0; i < kThreadM; ++i) {
#pragma unroll
      for (int turn = 0; turn < kThreadN; ++turn) {
        const int j = i % 2 == 0 ? turn : kThreadN - 1 - turn;
        acc[i][j] = fmaf(a[i], b[j], acc[i][j]);
      }
    }
  }
};

// A slice is 8 of K. mma does not care which rows, columns and values of K its fragments stand for, so they
// are chosen for wide reads without bank conflicts: lane l reads runs of four, at K of 2 * (l % 4) and the
// next.
template <int kM = kThreadM, int kN = kThreadN>
struct TensorCores {
  static constexpr int kDepth = 8;
  using Rows = Runs<8, kVector, kM>;
  using Columns = Runs<4, 2 * kVector, kN>;
  using ColumnsRead = Runs<8, kVector, kN / 2>;

  static __device__ int row() { return warp_row() + Rows::first(lane() / 4); }
  static __device__ int column() { return warp_column() + Columns::first(lane() % 4); }

  static __device__ int a_start() { return lane() % 4 * 2 * kPlan.a.stride + row(); }
  static __device__ int b_start() {
    return lane() % 4 * 2 * kPlan.b.stride + warp_column() + ColumnsRead::first(lane() / 4);
  }

  float a[2][kM];
  float b[2][kN / 2];

  __device__ __forceinline__ void read(const float* tile_a, const float* tile_b, int slice) {
#pragma unroll
    for (int k = 0; k < 2; ++k) {
      Rows::read(a[k], tile_a + (slice * kDepth + k) * kPlan.a.stride);
      ColumnsRead::read(b[k], tile_b + (slice * kDepth + k) * kPlan.b.stride);
    }
  }

  __device__ __forceinline__ void add_to(float (&acc)[kM][kN]) const {
#pragma unroll
    for (int i = 0; i < kM; i += 2) {
      const u32 rows[4] = {ptx::round_to_tf32(a[0][i]), ptx::round_to_tf32(a[0][i + 1]),
                           ptx::round_to_tf32(a[1][i]), ptx::round_to_tf32(a[1][i + 1])};
#pragma unroll
      for (int read = 0; read < kN / 2; ++read) {
        const int j = read / kVector * 2 * kVector + read % kVector;
        ptx::mma_tf32(acc[i][j], acc[i][j + kVector], acc[i + 1][j], acc[i + 1][j + kVector], rows,
                      ptx::round_to_tf32(b[0][read]), ptx::round_to_tf32(b[1][read]));
      }
    }
  }
};

template <bool kTensorCores>
struct SliceFor {
  using Type = CudaCores;
};
template <>
struct SliceFor<true> {
  using Type = TensorCores<>;
};
using Slice = SliceFor<kPlan.tensor_cores>::Type;

}  // namespace tilehound::simt
