// The kernels of the GEMM checks. They share no arithmetic with any family, and compare on the device.
#pragma once

#include "check/elements.cuh"
#include "check/formula.h"
#include "check/gemm.h"
#include "check/packed.cuh"
#include "ptx/grid.cuh"
#include "ptx/timer.cuh"

namespace tilehound::check {

#ifdef TILEHOUND_CHECKS_PACKED
constexpr bool kPacked = true;
#else
constexpr bool kPacked = false;
#endif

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

// The writers' view of an input.
template <class T>
__device__ T* writable(const T* input) {
  return const_cast<T*>(input);
}

// ---- One element of D ----

struct Element {
  i64 matrix;  // Of B: the place in the batch, or the group.
  i64 row;     // Through the whole batch.
  int column;
};

__device__ inline ReferenceTerms terms_of(const DenseGemm& gemm, Element at) {
  const GemmKind& kind = gemm.kind;
  ReferenceTerms terms;
  const i64 bias = at.matrix * gemm.stride_bias + at.column;
  const i64 gate = gemm.halves_exchanged ? gemm.ldd : 0;
  if (kind.bias) terms.bias = load(kind.out, gemm.bias, bias + gate);
  if (kind.bias && gemm.ldd < gemm.n) terms.up_bias = load(kind.out, gemm.bias, bias + gemm.ldd - gate);
  if (kind.reads_c)
    terms.residual = double{gemm.beta} * load(kind.out, gemm.c, at.row * gemm.ldd + at.column);
  if (gemm.row_scale != nullptr) terms.row_scale = gemm.row_scale[at.row];
  if (gemm.column_scale != nullptr) terms.column_scale = gemm.column_scale[at.column];
  return terms;
}

// `up` is the other sum of a gated pair.
__device__ __forceinline__ void compare_element(const DenseGemm& gemm, const ErrorBound& bound, Element at,
                                                double sum, double up, Tally& tally) {
  ReferenceTerms terms = terms_of(gemm, at);
  terms.acc = {gemm.alpha * (gemm.halves_exchanged ? up : sum), bound.accumulation};
  terms.up = {gemm.alpha * (gemm.halves_exchanged ? sum : up), bound.accumulation};
  double expected = terms.acc.value + terms.residual + terms.bias;
  double tolerance =
      bound.tolerance(expected, fabs(terms.acc.value) + fabs(terms.residual) + fabs(terms.bias));
  if (!gemm.kind.formula.empty()) {
    const Bounded result = reference_formula(gemm.kind.formula, terms, gemm.kind.out);
    expected = result.value;
    tolerance = bound.rounded(expected, result.error);
  }

  const i64 index = at.row * gemm.ldd + at.column;
  const float found = load(gemm.kind.out, gemm.d, index);
  const bool overflows =
      isinf(found) && found == rounded(gemm.kind.out, expected + copysign(tolerance, expected));
  const bool undefined = !gemm.kind.formula.empty() && !isfinite(tolerance);
  // Written so that NaN fails.
  const bool right =
      undefined ? !is_poison(gemm.kind.out, gemm.d, index) : overflows || fabs(found - expected) <= tolerance;
  if (!right) tally.add(index, expected, tolerance);
  tally.weigh(fabs(found - expected), tolerance);
}

// ---- Exact checks ----

// A block's largest element becomes 448. If it is a multiple of 7, its scale is exact too.
__device__ inline float unit_of_a(const DenseGemm& gemm) {
  return gemm.kind.scaling == Scaling::kDynamic ? 0.875F : 1;
}

__device__ __forceinline__ void write_lines(const DenseGemm& gemm, const IntegerInputs& inputs,
                                            IntegerInputs::Side side) {
  const bool is_a = side == IntegerInputs::kA;
  void* array = writable(is_a ? gemm.a : gemm.b);
  const Dtype type = is_a ? gemm.kind.a_type() : gemm.kind.b_type();
  const int matrices = is_a ? gemm.matrices() : gemm.batch;
  const int lines = is_a ? gemm.m : gemm.n;
  const auto write = [&](u64 matrix, int line, int k, u64 index) {
    float value = inputs.element(side, inputs.line(side, matrix * lines + line), k);
    if (is_fp8(type)) value /= inputs.input_scale(side, gemm.scale_index(is_a, matrix, line, k));
    store(type, array, index, is_a ? value * unit_of_a(gemm) : value);
  };
  if (is_a ? gemm.kind.a_k_major : gemm.kind.b_k_major) {
    for_each_element(matrices, lines, gemm.k, write);
  } else {
    for_each_element(matrices, gemm.k, lines,
                     [&](u64 matrix, int k, int line, u64 index) { write(matrix, line, k, index); });
  }
}

// Does nothing if the call lacks this array.
template <class Value>
__device__ __forceinline__ void write_array(Dtype type, const void* array, u64 count, Value value) {
  if (array == nullptr) return;
  for (u64 i = thread_index(); i < count; i += thread_count()) store(type, writable(array), i, value(i));
}

__device__ __forceinline__ void write_inputs(const DenseGemm& gemm, const IntegerInputs& inputs) {
  using enum IntegerInputs::Side;
  constexpr Dtype kF32 = Dtype::kF32;
  const u64 rows = u64{1} * gemm.matrices() * gemm.m;
  const u64 biases = gemm.n + (gemm.batch - 1) * gemm.stride_bias;
  write_lines(gemm, inputs, kA);
  kPacked ? write_weights(gemm) : write_lines(gemm, inputs, kB);
  write_array(gemm.kind.out, gemm.c, rows * gemm.ldd, [&](u64 i) { return inputs.c(i); });
  write_array(gemm.kind.out, gemm.bias, biases, [&](u64 i) { return inputs.bias(i); });
  write_array(kF32, gemm.row_scale, rows, [&](u64 i) { return inputs.output_scale(kA, i); });
  write_array(kF32, gemm.column_scale, gemm.ldd, [&](u64 i) { return inputs.output_scale(kB, i); });
  write_array(kF32, gemm.a_scales.data, gemm.a_scale_count, [&](u64 i) { return inputs.input_scale(kA, i); });
  write_array(kF32, gemm.b_scales.data, gemm.b_scale_count, [&](u64 i) { return inputs.input_scale(kB, i); });
  for (u64 i = thread_index(); gemm.kind.grouped && i < gemm.batch; i += thread_count())
    writable(gemm.group_ends)[i] = gemm.true_group_ends[i];
}

extern "C" __global__ void write_integers(const __grid_constant__ DenseGemm gemm, IntegerInputs inputs) {
  write_inputs(gemm, inputs);
}

// A kernel that does not wait for this one reads old inputs, or has its early output overwritten.
extern "C" __global__ void __launch_bounds__(kPacked ? kPackedWriterThreads : 1024, 1)
    write_integers_late(const __grid_constant__ DenseGemm gemm, IntegerInputs inputs) {
  constexpr u64 kDelayNs = 50'000;
  ptx::let_next_kernel_start();
  for (const u64 start = ptx::nanoseconds(); ptx::nanoseconds() - start < kDelayNs;) {
  }
  write_inputs(gemm, inputs);
  const u64 halves = u64{1} * gemm.matrices() * gemm.m * gemm.ldd * (size_of(gemm.kind.out) / 2);
  for (u64 i = thread_index(); i < halves; i += thread_count()) static_cast<u16*>(gemm.d)[i] = 0xffff;
}

// One thread for each pair of vectors.
extern "C" __global__ void tabulate_dot_products(IntegerInputs inputs, int* table) {
  const u32 pair = thread_index();
  table[pair] = inputs.dot(pair / IntegerInputs::kVectors, pair % IntegerInputs::kVectors);
}

__device__ inline int group_of(const DenseGemm& gemm, int row) {
  int group = 0;
  for (int jump = kMaxGroups / 2; jump > 0; jump /= 2) {
    if (group + jump < gemm.batch && gemm.true_group_ends[group + jump - 1] <= row) group += jump;
  }
  return group;
}

// Calls compare(element, sum, up) for every element of D.
template <class Compare>
__device__ __forceinline__ void for_each_exact_sum(const DenseGemm& gemm, const IntegerInputs& inputs,
                                                   const int* table, Compare compare) {
  for_each_element(gemm.matrices(), gemm.m, gemm.ldd, [&](u64 matrix, int row, int column, u64) {
    const Element at{gemm.kind.grouped ? group_of(gemm, row) : i64(matrix), i64(matrix) * gemm.m + row,
                     column};
    const IntegerInputs::Line a = inputs.line(IntegerInputs::kA, at.row);
    const auto sum = [&](int line) {
      const IntegerInputs::Line b = inputs.line(IntegerInputs::kB, at.matrix * gemm.n + line);
      return unit_of_a(gemm) * (a.scale * b.scale * table[a.vector * IntegerInputs::kVectors + b.vector]);
    };
    compare(at, sum(column), sum(gemm.n - gemm.ldd + column));
  });
}

extern "C" __global__ void compare_exactly(DenseGemm gemm, IntegerInputs inputs, const int* table,
                                           Findings* findings) {
  Tally tally(gemm.kind.out, gemm.d);
  for_each_exact_sum(gemm, inputs, table, [&](Element at, float sum, float) {
    const i64 index = at.row * gemm.ldd + at.column;
    // Alpha and beta have so few bits that no step here rounds.
    float exact = gemm.alpha * sum;
    if (gemm.kind.reads_c) exact += gemm.beta * inputs.c(index);
    if (gemm.kind.bias) exact += inputs.bias(at.matrix * gemm.stride_bias + at.column);
    const float expected = rounded(gemm.kind.out, exact);
    if (load(gemm.kind.out, gemm.d, index) != expected) tally.add(index, expected, 0);
  });
  tally.report(findings);
}

// For results that cannot be exact, although the sums are known.
extern "C" __global__ void __launch_bounds__(kThreads, 1)
    compare_closely(const __grid_constant__ DenseGemm gemm, IntegerInputs inputs, const int* table,
                    ErrorBound bound, Findings* findings) {
  Tally tally(gemm.kind.out, gemm.d);
  for_each_exact_sum(gemm, inputs, table, [&](Element at, float sum, float up) {
    compare_element(gemm, bound, at, sum, up, tally);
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

  __device__ void choose(const Sample& sample, int first, int count, int begin, int end) {
    const int i = first + threadIdx.x;
    if (threadIdx.x < kTile) lines[threadIdx.x] = i < count ? begin + sample.pick(i, count, end - begin) : -1;
  }
};

// A thread's share of a panel's next step. It waits in registers, so that loading overlaps the arithmetic.
struct Feeder {
  static constexpr int kShare = kDepth * kTile / kThreads;

  const DenseGemm& gemm;
  Panel& panel;
  bool is_a;
  i64 matrix;
  int shift;  // Of all lines.
  Dtype type = is_a ? gemm.kind.in : gemm.kind.b_type();
  bool k_major = is_a ? gemm.kind.a_k_major : gemm.kind.b_k_major;
  u32 bits[kShare];
  float scales[kShare];

  // Neighbouring threads read neighbouring addresses.
  __device__ int slot(int i) const {
    return k_major ? (i * kThreads + threadIdx.x) / kDepth : threadIdx.x % kTile;
  }
  __device__ int depth(int i) const {
    return k_major ? threadIdx.x % kDepth : (i * kThreads + threadIdx.x) / kTile;
  }

  __device__ __forceinline__ void fetch(int first_k) {
    const i64 start = matrix * (is_a ? gemm.stride_a : gemm.stride_b);
    const i64 leading = is_a ? gemm.lda : gemm.ldb;
    const float* all_scales = is_a ? gemm.a_scales.data : gemm.b_scales.data;
#pragma unroll
    for (int i = 0; i < kShare; ++i) {
      const int line = panel.lines[slot(i)] + shift;
      const int k = first_k + depth(i);
      const bool inside = line >= shift && k < gemm.k;
      const i64 index = start + (k_major ? line * leading + k : k * leading + line);
      scales[i] = inside && is_fp8(type) ? all_scales[gemm.scale_index(is_a, matrix, line, k)] : 1.0F;
      if (kPacked && !is_a) {
        const float2 weight = inside ? weight_at(gemm, matrix, line, k) : float2{};
        bits[i] = __float_as_uint(weight.x);
        scales[i] *= weight.y;
      } else {
        bits[i] = inside ? load_bits(type, is_a ? gemm.a : gemm.b, index) : 0;
      }
    }
  }

  __device__ __forceinline__ void publish() const {
#pragma unroll
    for (int i = 0; i < kShare; ++i)
      panel.values[depth(i)][slot(i)] =
          double{from_bits(kPacked && !is_a ? Dtype::kF32 : type, bits[i])} * scales[i];
  }
};

__device__ inline int own_row(int sum) { return threadIdx.x / kSide + sum / kOwn * kSide; }
__device__ inline int own_column(int sum) { return threadIdx.x % kSide + sum % kOwn * kSide; }

// With the columns of B that lie `shift` after the panel's.
__device__ __forceinline__ void multiply_panels(const DenseGemm& gemm, i64 matrix, Panel& a, Panel& b,
                                                int shift, double* results) {
  double sums[kOwn * kOwn] = {};
  Feeder next_a{gemm, a, true, matrix, 0};
  Feeder next_b{gemm, b, false, matrix, shift};
  next_a.fetch(0);
  next_b.fetch(0);
  for (int first_k = 0; first_k < gemm.k; first_k += kDepth) {
    next_a.publish();
    next_b.publish();
    __syncthreads();
    next_a.fetch(first_k + kDepth);
    next_b.fetch(first_k + kDepth);
#pragma unroll 4
    for (int depth = 0; depth < kDepth; ++depth) {
#pragma unroll
      for (int i = 0; i < kOwn * kOwn; ++i)
        sums[i] += a.values[depth][own_row(i)] * b.values[depth][own_column(i)];
    }
    __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < kOwn * kOwn; ++i) results[i] = sums[i];
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    compare_with_reference(const __grid_constant__ DenseGemm gemm, Sample sample, ErrorBound bound,
                           Findings* findings) {
  __shared__ Panel a;
  __shared__ Panel b;
  const i64 tiles_down = ceil_div(sample.rows, kTile);
  const i64 tiles_across = ceil_div(sample.columns, kTile);
  Tally tally(gemm.kind.out, gemm.d);

  for (i64 tile = blockIdx.x; tile < gemm.batch * tiles_down * tiles_across; tile += gridDim.x) {
    const i64 matrix = tile / (tiles_down * tiles_across);
    const int begin = gemm.kind.grouped && matrix > 0 ? gemm.true_group_ends[matrix - 1] : 0;
    const int end = gemm.kind.grouped ? gemm.true_group_ends[matrix] : gemm.m;
    const int first_row = tile / tiles_across % tiles_down * kTile;
    if (first_row >= end - begin) continue;
    a.choose(sample, first_row, min(sample.rows, end - begin), begin, end);
    b.choose(sample, tile % tiles_across * kTile, sample.columns, 0, gemm.ldd);
    __syncthreads();

    double sums[2][kOwn * kOwn] = {};  // The second half is for a gated pair.
#pragma unroll 1
    for (int half = 0; half * gemm.ldd < gemm.n; ++half)
      multiply_panels(gemm, matrix, a, b, half * gemm.ldd, sums[half]);
#pragma unroll 1
    for (int i = 0; i < kOwn * kOwn; ++i) {
      const int row = a.lines[own_row(i)];
      const Element at{matrix, (gemm.kind.grouped ? 0 : matrix * gemm.m) + row, b.lines[own_column(i)]};
      if (row >= 0 && at.column >= 0) compare_element(gemm, bound, at, sums[0][i], sums[1][i], tally);
    }
    __syncthreads();  // The next tile replaces the lines.
  }
  tally.report(findings);
}

// For the elements that the reference leaves out. They have no expected value, and a formula's may be
// infinite.
extern "C" __global__ void require_finite(DenseGemm gemm, Findings* findings) {
  Tally tally(gemm.kind.out, gemm.d);
  for (u64 i = thread_index(); i < u64{1} * gemm.matrices() * gemm.m * gemm.ldd; i += thread_count()) {
    const bool plain = gemm.kind.formula.empty();
    if (plain ? !isfinite(load(gemm.kind.out, gemm.d, i)) : is_poison(gemm.kind.out, gemm.d, i))
      tally.add(i, nan(""), 0);
  }
  tally.report(findings);
}

}  // namespace tilehound::check
