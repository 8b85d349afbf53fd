// The kernels of the GEMM checks. They share no arithmetic with any family, and compare on the device.
#pragma once

#include "check/elements.cuh"
#include "check/gemm.h"
#include "ptx/grid.cuh"
#include "ptx/timer.cuh"

namespace tilehound::check {

// Calls visit(matrix, outer, inner, index) for every element of a dense batch. A warp takes a stretch of one
// line at a time, which keeps divisions out of the inner loop.
template <class Visit>
__device__ __forceinline__ void for_each_element(int batch, int outers, int inners, Visit visit) {
  constexpr u32 kStretch = 1024;
  const u64 stretches = ceil_div<u32>(inners, kStretch);
  const u64 items = stretches * batch * outers;
  for (u64 item = thread_index() / 32; item < items; item += thread_count() / 32) {
    const u64 line = item / stretches;
    const u64 matrix = line / outers;
    const int outer = line - matrix * outers;
    const int begin = (item - line * stretches) * kStretch;
    const int end = min(begin + int{kStretch}, inners);
    for (int inner = begin + threadIdx.x % 32; inner < end; inner += 32) {
      visit(matrix, outer, inner, line * inners + inner);
    }
  }
}

// ---- Exact checks ----

__device__ __forceinline__ void write_lines(const DenseGemm& gemm, const IntegerInputs& inputs,
                                            IntegerInputs::Side side) {
  const bool is_a = side == IntegerInputs::kA;
  void* array = is_a ? gemm.a : gemm.b;
  const int lines = is_a ? gemm.m : gemm.n;
  const auto write = [&](u64 matrix, int line, int k, u64 index) {
    store(gemm.kind.in, array, index, inputs.element(side, inputs.line(side, matrix * lines + line), k));
  };
  if (is_a ? gemm.kind.a_k_major : gemm.kind.b_k_major) {
    for_each_element(gemm.batch, lines, gemm.k, write);
  } else {
    for_each_element(gemm.batch, gemm.k, lines,
                     [&](u64 matrix, int k, int line, u64 index) { write(matrix, line, k, index); });
  }
}

__device__ __forceinline__ void write_inputs(const DenseGemm& gemm, const IntegerInputs& inputs) {
  write_lines(gemm, inputs, IntegerInputs::kA);
  write_lines(gemm, inputs, IntegerInputs::kB);
  if (gemm.kind.reads_c) {
    for_each_element(gemm.batch, gemm.m, gemm.n,
                     [&](u64, int, int, u64 index) { store(gemm.kind.out, gemm.c, index, inputs.c(index)); });
  }
  if (gemm.kind.bias) {
    for (u64 i = thread_index(); i < gemm.n; i += thread_count())
      store(gemm.kind.out, gemm.bias, i, inputs.bias(i));
  }
}

extern "C" __global__ void write_integers(DenseGemm gemm, IntegerInputs inputs) {
  write_inputs(gemm, inputs);
}

// A kernel that does not wait for this one reads old inputs, or has its early output overwritten.
extern "C" __global__ void __launch_bounds__(1024) write_integers_late(DenseGemm gemm, IntegerInputs inputs) {
  constexpr u64 kDelayNs = 50'000;
  ptx::let_next_kernel_start();
  for (const u64 start = ptx::nanoseconds(); ptx::nanoseconds() - start < kDelayNs;) {
  }
  write_inputs(gemm, inputs);
  const u64 halves = u64{1} * gemm.batch * gemm.m * gemm.n * (size_of(gemm.kind.out) / 2);
  for (u64 i = thread_index(); i < halves; i += thread_count()) static_cast<u16*>(gemm.d)[i] = 0xffff;
}

// One thread for each pair of vectors.
extern "C" __global__ void tabulate_dot_products(IntegerInputs inputs, int* table) {
  const u32 pair = thread_index();
  table[pair] = inputs.dot(pair / IntegerInputs::kVectors, pair % IntegerInputs::kVectors);
}

extern "C" __global__ void compare_exactly(DenseGemm gemm, IntegerInputs inputs, const int* table,
                                           Findings* findings) {
  Tally tally(gemm.kind.out, gemm.d);
  for_each_element(gemm.batch, gemm.m, gemm.n, [&](u64 matrix, int row, int column, u64 index) {
    const IntegerInputs::Line a = inputs.line(IntegerInputs::kA, matrix * gemm.m + row);
    const IntegerInputs::Line b = inputs.line(IntegerInputs::kB, matrix * gemm.n + column);
    // Alpha and beta have so few bits that no step here rounds.
    float exact = gemm.alpha * (a.scale * b.scale * table[a.vector * IntegerInputs::kVectors + b.vector]);
    if (gemm.kind.reads_c) exact += gemm.beta * inputs.c(index);
    if (gemm.kind.bias) exact += inputs.bias(column);
    const float expected = rounded(gemm.kind.out, exact);
    if (load(gemm.kind.out, gemm.d, index) != expected) tally.add(index, expected, 0);
  });
  tally.report(findings);
}

// ---- The FP64 reference ----

constexpr int kTile = Sample::kTile;
constexpr int kDepth = 16;           // Of K, in shared memory at a time.
constexpr int kSide = 16;            // The threads of a block form a square,
constexpr int kOwn = kTile / kSide;  // and each has a square of sums.
static_assert(kSide * kSide == kThreads);

// Some rows of A, or columns of B, in shared memory.
struct Panel {
  int lines[kTile];  // -1 past the end of the sample.
  double values[kDepth][kTile + 1];

  __device__ void choose(const Sample& sample, int first, int count, int extent) {
    const int i = first + threadIdx.x;
    if (threadIdx.x < kTile) lines[threadIdx.x] = i < count ? sample.pick(i, count, extent) : -1;
  }
};

// A thread's share of a panel's next step. It waits in registers, so that loading overlaps the arithmetic.
struct Feeder {
  static constexpr int kShare = kDepth * kTile / kThreads;

  Panel& panel;
  const u16* matrix;
  bool k_major;
  int extent;
  u16 bits[kShare];

  // Neighbouring threads read neighbouring addresses.
  __device__ int slot(int i) const {
    return k_major ? (i * kThreads + threadIdx.x) / kDepth : threadIdx.x % kTile;
  }
  __device__ int depth(int i) const {
    return k_major ? threadIdx.x % kDepth : (i * kThreads + threadIdx.x) / kTile;
  }

  __device__ __forceinline__ void fetch(int first_k, int end_k) {
#pragma unroll
    for (int i = 0; i < kShare; ++i) {
      const i64 line = panel.lines[slot(i)];
      const i64 k = first_k + depth(i);
      bits[i] = line >= 0 && k < end_k ? matrix[k_major ? line * end_k + k : k * extent + line] : 0;
    }
  }

  __device__ __forceinline__ void publish(Dtype type) const {
#pragma unroll
    for (int i = 0; i < kShare; ++i) {
      panel.values[depth(i)][slot(i)] =
          type == Dtype::kF16 ? ptx::widen<Dtype::kF16>(bits[i]) : ptx::widen<Dtype::kBf16>(bits[i]);
    }
  }
};

__device__ inline int own_row(int sum) { return threadIdx.x / kSide + sum / kOwn * kSide; }
__device__ inline int own_column(int sum) { return threadIdx.x % kSide + sum % kOwn * kSide; }

__device__ __forceinline__ void multiply_panels(const DenseGemm& gemm, i64 matrix, Panel& a, Panel& b,
                                                double (&sums)[kOwn * kOwn]) {
  Feeder next_a{a, static_cast<const u16*>(gemm.a) + matrix * gemm.m * gemm.k, gemm.kind.a_k_major, gemm.m};
  Feeder next_b{b, static_cast<const u16*>(gemm.b) + matrix * gemm.n * gemm.k, gemm.kind.b_k_major, gemm.n};
  next_a.fetch(0, gemm.k);
  next_b.fetch(0, gemm.k);
  for (int first_k = 0; first_k < gemm.k; first_k += kDepth) {
    next_a.publish(gemm.kind.in);
    next_b.publish(gemm.kind.in);
    __syncthreads();
    next_a.fetch(first_k + kDepth, gemm.k);
    next_b.fetch(first_k + kDepth, gemm.k);
#pragma unroll 4
    for (int depth = 0; depth < kDepth; ++depth) {
#pragma unroll
      for (int i = 0; i < kOwn * kOwn; ++i)
        sums[i] += a.values[depth][own_row(i)] * b.values[depth][own_column(i)];
    }
    __syncthreads();
  }
}

__device__ inline void compare_element(const DenseGemm& gemm, const ErrorBound& bound, i64 matrix, int row,
                                       int column, double sum, Tally& tally) {
  if (row < 0 || column < 0) return;
  const i64 index = (matrix * gemm.m + row) * gemm.n + column;
  const double product = gemm.alpha * sum;
  const double c = gemm.kind.reads_c ? double{gemm.beta} * load(gemm.kind.out, gemm.c, index) : 0.0;
  const double bias = gemm.kind.bias ? load(gemm.kind.out, gemm.bias, column) : 0.0;
  const double expected = product + c + bias;
  const double tolerance = bound.tolerance(expected, fabs(product) + fabs(c) + fabs(bias));
  // Written so that NaN fails.
  if (!(fabs(load(gemm.kind.out, gemm.d, index) - expected) <= tolerance))
    tally.add(index, expected, tolerance);
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    compare_with_reference(DenseGemm gemm, Sample sample, ErrorBound bound, Findings* findings) {
  __shared__ Panel a;
  __shared__ Panel b;
  const i64 tiles_down = ceil_div(sample.rows, kTile);
  const i64 tiles_across = ceil_div(sample.columns, kTile);
  Tally tally(gemm.kind.out, gemm.d);

  for (i64 tile = blockIdx.x; tile < gemm.batch * tiles_down * tiles_across; tile += gridDim.x) {
    const i64 matrix = tile / (tiles_down * tiles_across);
    a.choose(sample, tile / tiles_across % tiles_down * kTile, sample.rows, gemm.m);
    b.choose(sample, tile % tiles_across * kTile, sample.columns, gemm.n);
    __syncthreads();

    double sums[kOwn * kOwn] = {};
    multiply_panels(gemm, matrix, a, b, sums);
#pragma unroll
    for (int i = 0; i < kOwn * kOwn; ++i) {
      compare_element(gemm, bound, matrix, a.lines[own_row(i)], b.lines[own_column(i)], sums[i], tally);
    }
    __syncthreads();  // The next tile replaces the lines.
  }
  tally.report(findings);
}

// For the elements that the reference leaves out. They have no expected value.
extern "C" __global__ void require_finite(DenseGemm gemm, Findings* findings) {
  Tally tally(gemm.kind.out, gemm.d);
  for (u64 i = thread_index(); i < u64{1} * gemm.batch * gemm.m * gemm.n; i += thread_count()) {
    if (!isfinite(load(gemm.kind.out, gemm.d, i))) tally.add(i, nan(""), 0);
  }
  tally.report(findings);
}

}  // namespace tilehound::check
