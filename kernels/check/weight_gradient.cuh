// The referee's kernels for a weight gradient. Each column of A and B is a copy of one of their first few, so
// a small table of FP64 sums has every element's right value.
#pragma once

#include "check/elements.cuh"
#include "check/weight_gradient.h"
#include "weight_gradient/launch.h"

namespace tilehound::check {

__device__ inline u32 original_of(u32 column) {
  return column < kOriginals ? column : mix(column) % kOriginals;
}

// From `least` to `least + count - 1`. With a `run`, the sign changes after each so many rows.
extern "C" __global__ void write_integers(Columns matrix, u32 seed, int least, int count, int run) {
  for (u64 i = thread_index(); i < matrix.rows * matrix.stride; i += thread_count()) {
    const int value = least + int(hash(seed, i) % count);
    store(matrix.type, matrix.data, i, run > 0 && i / matrix.stride / run % 2 == 1 ? -value : value);
  }
}

// What lies between the rows becomes NaN.
extern "C" __global__ void copy_originals(Columns matrix) {
  u16* const elements = static_cast<u16*>(matrix.data);
  for (u64 i = thread_index(); i < matrix.rows * matrix.stride; i += thread_count()) {
    const u32 column = i % matrix.stride;
    if (column >= matrix.columns) {
      elements[i] = 0xffff;
    } else if (column >= kOriginals) {
      elements[i] = elements[i - column + original_of(column)];
    }
  }
}

// `starts` has each group's first row, and then the last one's end.
extern "C" __global__ void sum_originals(WeightGradientParams call, Dtype type, const int* starts,
                                         ExactSum* table) {
  for (u64 i = thread_index(); i < u64(call.groups) * kOriginals * kOriginals; i += thread_count()) {
    const int group = i / (kOriginals * kOriginals), of_a = i / kOriginals % kOriginals,
              of_b = i % kOriginals;
    if (of_a >= call.height || of_b >= call.width) continue;
    ExactSum sum{};
    for (i64 row = starts[group]; row < starts[group + 1]; ++row) {
      const double term =
          double(load(type, call.a, row * call.lda + of_a)) * load(type, call.b, row * call.ldb + of_b);
      sum.value += term;
      sum.magnitude += fabs(term);
    }
    table[i] = sum;
  }
}

extern "C" __global__ void compare_sums(WeightGradientParams call, Dtype type, const ExactSum* table,
                                        bool exact, Findings* findings) {
  Tally tally(type, call.d);
  for (u64 i = thread_index(); i < u64(call.groups) * call.height * call.width; i += thread_count()) {
    const u64 line = i / call.width;
    const auto [value, magnitude] =
        table[(line / call.height * kOriginals + original_of(line % call.height)) * kOriginals +
              original_of(i % call.width)];
    const double rounding = type == Dtype::kBf16 ? 0x1p-8 * fabs(value) : 0x1p-11 * fabs(value) + 0x1p-25;
    const double tolerance = exact || magnitude == 0 ? 0 : rounding + 0x1p-16 * magnitude;
    const float found = load(type, call.d, i);
    const bool right = isnan(value) ? isnan(found) && !is_poison(type, call.d, i)
                       : exact      ? found == rounded(type, value)
                                    : fabs(found - value) <= tolerance;
    if (!right) tally.add(i, value, tolerance);
  }
  tally.report(findings);
}

}  // namespace tilehound::check
