// The references of a mixture of experts, in FP64, and the comparison with them.
#pragma once

#include "check/elements.cuh"
#include "check/moe_packed.cuh"
#include "ptx/grid.cuh"
#include "ptx/timer.cuh"

namespace tilehound::check {

__device__ inline bool is_rounded(u64 reference) { return reference % kMoeReferences >= kMoePatterns; }

template <class T>
__device__ inline T warp_sum(T value) {
  for (int bit = 1; bit < 32; bit *= 2) value += __shfl_xor_sync(~0U, value, bit);
  return value;
}

// With `late`, the next kernel starts long before x is written.
extern "C" __global__ void copy_patterns(MoeCase test, int late) {
  constexpr u64 kDelayNs = 50'000;
  if (late) ptx::let_next_kernel_start();
  for (const u64 start = ptx::nanoseconds(); late && ptx::nanoseconds() - start < kDelayNs;) {
  }
  const u64 hidden = test.up.k;
  for (u64 i = thread_index(); i < test.call.tokens * hidden; i += thread_count()) {
    const int token = i / hidden;
    const u16 bits =
        static_cast<const u16*>(test.patterns)[pattern_of(test.seed, token) * hidden + i % hidden];
    static_cast<u16*>(const_cast<void*>(test.call.x))[token * u64{test.call.x_pitch / 2} + i % hidden] =
        token == test.nan_token ? 0x7fff : bits;
  }
}

// Also late, from where the right ones were kept.
extern "C" __global__ void copy_words(const u32* source, u32* target, u64 count) {
  constexpr u64 kDelayNs = 50'000;
  ptx::let_next_kernel_start();
  for (const u64 start = ptx::nanoseconds(); ptx::nanoseconds() - start < kDelayNs;) {
  }
  for (u64 i = thread_index(); i < count; i += thread_count()) target[i] = source[i];
}

__device__ inline double gate(const MoeCase& test, const double* row, int column) {
  const MoeKind& kind = test.kind;
  if (!kind.gated()) return row[column] > 0 ? row[column] * row[column] : 0;
  const double limit = test.call.limit;
  const double g = fmin(row[kind.interleaved ? 2 * column : column], limit);
  const double up = fmax(fmin(row[kind.interleaved ? 2 * column + 1 : test.down.k + column], limit), -limit);
  const double z = test.call.gate_scale * g;
  const double share = kind.activation == MoeActivation::kSwiglu ? 1 / (1 + exp(-z))
                       : kind.activation == MoeActivation::kGeglu
                           ? normcdf(z)
                           : 0.5 + 0.5 * tanh(0.7978845608028654 * (z + 0.044715 * z * z * z));
  return g * share * (up + test.call.up_offset);
}

// A product's input. A warp takes 128 elements of a row, which in FP8 share a scale.
extern "C" __global__ void prepare_input(MoeCase test, int second) {
  const MoeReference& product = second ? test.down : test.up;
  const u64 blocks = ceil_div(product.k, kMoeScaleBlock);
  const u64 rows = u64{kMoeReferences} * (second ? test.call.experts : 1);
  for (u64 item = thread_index() / 32; item < rows * blocks; item += thread_count() / 32) {
    const u64 row = item / blocks;
    if (second && !test.is_chosen[row / kMoeReferences]) continue;
    const int first = item % blocks * kMoeScaleBlock + threadIdx.x % 32 * 4;
    double values[4] = {};
    float largest = 1e-30F;
    for (int i = 0; i < 4 && first < product.k; ++i) {
      values[i] = second ? gate(test, test.up.output + row * test.up.n, first + i)
                         : load(test.kind.type, test.patterns, row % kMoePatterns * product.k + first + i);
      if (is_rounded(row)) values[i] = rounded(test.kind.type, values[i]);
      largest = fmaxf(largest, fabs(values[i]));
    }
    for (int bit = 1; bit < 32; bit *= 2) largest = fmaxf(largest, __shfl_xor_sync(~0U, largest, bit));
    const double scale = largest / 448;
    for (int i = 0; i < 4 && first < product.k; ++i) {
      product.input[row * product.k + first + i] =
          test.kind.fp8() && is_rounded(row)
              ? scale * from_bits(Dtype::kE4m3, to_fp8(Dtype::kE4m3, values[i] / scale))
              : values[i];
    }
  }
}

__device__ inline double weight_at(const MoeKind& kind, const MoeReference& product, i64 expert, i64 n,
                                   i64 k) {
  if (kind.is_packed())
    return packed_weight(
        {const_cast<void*>(product.weights), {kind.format, 1, product.n, product.k}, kind.type}, expert, n,
        k);
  const i64 index =
      expert * product.n * product.k + (kind.transposed ? k * product.n + n : n * product.k + k);
  if (!kind.fp8()) return load(kind.type, product.weights, index);
  const i64 block =
      (expert * product.n + n) / kMoeScaleBlock * (product.k / kMoeScaleBlock) + k / kMoeScaleBlock;
  return double{load(Dtype::kE4m3, product.weights, index)} * product.scales[block];
}

// A warp takes four outputs of an expert.
extern "C" __global__ void multiply_references(MoeCase test, int second) {
  constexpr int kOutputs = 4;
  const MoeReference& product = second ? test.down : test.up;
  const u64 outputs = u64{1} * test.call.experts * product.n;
  for (u64 first = thread_index() / 32 * kOutputs; first < outputs; first += thread_count() / 32 * kOutputs) {
    const i64 expert = first / product.n;
    const i64 n = first % product.n;
    if (!test.is_chosen[expert]) continue;
    const double* input = product.input + (second ? expert * kMoeReferences * product.k : 0);
    double sums[kOutputs][kMoeReferences] = {};
    for (int k = threadIdx.x % 32; k < product.k; k += 32) {
#pragma unroll
      for (int i = 0; i < kOutputs; ++i) {
        const double weight = weight_at(test.kind, product, expert, n + i, k);
#pragma unroll
        for (int row = 0; row < kMoeReferences; ++row) sums[i][row] += weight * input[row * product.k + k];
      }
    }
#pragma unroll
    for (int i = 0; i < kOutputs * kMoeReferences; ++i) {
      const int row = i % kMoeReferences;
      const int output = i / kMoeReferences;
      const double sum = warp_sum(sums[output][row]) +
                         (product.bias ? load(test.kind.type, product.bias, first + output) : 0);
      product.output[(expert * kMoeReferences + row) * product.n + n + output] =
          is_rounded(row) ? rounded(test.kind.type, sum) : sum;
    }
  }
}

// The exact element of y, and the one with roundings.
__device__ inline double2 combined(const MoeCase& test, int token, int column) {
  const MoeParams& call = test.call;
  double2 sums{};
  for (u32 pair = token * call.top.value; pair < (token + 1) * call.top.value; ++pair) {
    const i64 id =
        call.wide_ids ? static_cast<const i64*>(call.ids)[pair] : static_cast<const int*>(call.ids)[pair];
    if (id < 0 || id >= call.experts) continue;
    const double* exact =
        test.down.output + (id * kMoeReferences + pattern_of(test.seed, token)) * test.down.n + column;
    const double weight = load(call.weight_type, call.weights, pair);
    sums.x += weight * exact[0];
    sums.y += weight * exact[kMoePatterns * test.down.n];
  }
  return {sums.x, rounded(test.kind.type, sums.y)};
}

// Errors pass through a gate, so no bound follows from the inputs. A token's RMS error may be twice that of
// the reference with roundings, plus one unit in the last place. No element may be off by six times that. A
// warp takes a token.
extern "C" __global__ void compare_tokens(MoeCase test, Findings* findings) {
  const Dtype type = test.kind.type;
  const int hidden = test.down.n;
  const double unit = type == Dtype::kF16 ? 0x1p-11 : 0x1p-8;
  Tally tally(type, test.call.y);
  for (i64 token = thread_index() / 32; token < test.call.tokens; token += thread_count() / 32) {
    if (token == test.nan_token) continue;
    double size = 0;
    double rounding = 0;
    double error = 0;
    for (int column = threadIdx.x % 32; column < hidden; column += 32) {
      const double2 expected = combined(test, token, column);
      const double off = load(type, test.call.y, token * hidden + column) - expected.x;
      size += expected.x * expected.x;
      rounding += (expected.y - expected.x) * (expected.y - expected.x);
      error += off * off;
    }
    const double allowed = 2 * sqrt(warp_sum(rounding) / hidden) + unit * sqrt(warp_sum(size) / hidden);
    error = sqrt(warp_sum(error) / hidden);
    tally.weigh(error, allowed);
    // A few elements say little about their RMS.
    const double tolerance = hidden < 64 || error <= allowed ? 6 * allowed : allowed;
    for (int column = threadIdx.x % 32; column < hidden; column += 32) {
      const double expected = combined(test, token, column).x;
      if (!(fabs(load(type, test.call.y, token * hidden + column) - expected) <= tolerance))
        tally.add(token * hidden + column, expected, tolerance);
    }
  }
  tally.report(findings);
}

}  // namespace tilehound::check
