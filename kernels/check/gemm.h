// The inputs, expected values and error bound of the GEMM checks. Host and device both include it.
#pragma once

#include "check/workbench.h"

namespace tilehound::check {

inline int count_bits(u32 bits) {
#ifdef __CUDA_ARCH__
  return __popc(bits);
#else
  return __builtin_popcount(bits);
#endif
}

// A call on matrices without padding.
struct DenseGemm {
  GemmKind kind;
  int m = 0;
  int n = 0;
  int k = 0;
  int batch = 1;
  float alpha = 1;
  float beta = 0;
  void* a = nullptr;
  void* b = nullptr;
  void* c = nullptr;
  void* bias = nullptr;
  void* d = nullptr;
};

// Integer inputs whose product is known for every element without multiplying the matrices.
//
// A row of A or a column of B is a "line": one of kVectors random vectors of +1 and -1, times -3, -1, 1 or 3.
// A table of the vectors' dot products then gives every sum. No element is 0, so each k counts in each sum;
// and lines are drawn by hash, so a misplaced row, column or tile lands on other values. Sums spread as
// 9 sqrt(K) at most, and are therefore exact in fp32, whether it rounds or truncates, and in any order.
struct IntegerInputs {
  enum Side : u32 { kA, kB };
  static constexpr u32 kVectors = 256;
  static constexpr int kSpike = 512;

  struct Line {
    u32 vector;
    int scale;
  };

  u32 seed = 0;
  int k = 0;
  // The first and last products of each sum are 2^18 or more, and cancel. That is beyond fp16's range and
  // swamps the rest in bf16, but leaves every partial sum an integer below 2^23. Needs a K of 2 or more.
  bool spikes = false;

  // Lines are numbered through the whole batch.
  constexpr Line line(Side side, u64 index) const {
    const u32 bits = hash(seed, 4 * index + side);
    return {bits % kVectors, static_cast<int>(bits >> 30) * 2 - 3};
  }

  // Elements 32 * word and on of a vector; a set bit is -1.
  constexpr u32 signs(Side side, u32 vector, int word) const {
    return hash(~seed, (static_cast<u64>(word) * kVectors + vector) * 2 + side);
  }

  constexpr int element(Side side, Line line, int index) const {
    if (spikes && index == 0) return line.scale * kSpike;
    if (spikes && index == k - 1) return line.scale * (side == kA ? kSpike : -kSpike);
    return (signs(side, line.vector, index / 32) >> (index % 32) & 1) != 0 ? -line.scale : line.scale;
  }

  // Of two vectors, 32 elements at a time. The spikes cancel, and are left out.
  int dot(u32 a_vector, u32 b_vector) const {
    const int end = spikes ? k - 1 : k;
    int sum = 0;
    for (int word = 0; word < ceil_div(end, 32); ++word) {
      u32 counted = end - 32 * word >= 32 ? ~0U : (1U << end % 32) - 1;
      if (spikes && word == 0) counted &= ~1U;
      const u32 negative = signs(kA, a_vector, word) ^ signs(kB, b_vector, word);
      sum += count_bits(counted) - 2 * count_bits(counted & negative);
    }
    return sum;
  }

  constexpr int c(u64 index) const { return static_cast<int>(hash(seed, 4 * index + 2) % 16) * 2 - 15; }
  constexpr int bias(u64 column) const { return static_cast<int>(hash(seed, 4 * column + 3) % 16) * 2 - 15; }
};

// The reference computes `rows` x `columns` elements of each matrix, in square tiles.
struct Sample {
  static constexpr int kTile = 64;

  int rows = 0;
  int columns = 0;
  u32 seed = 0;

  // One index from each of `count` equal stretches of `extent`, the first and the last included.
  constexpr int pick(int i, int count, int extent) const {
    if (i == 0) return 0;
    if (i == count - 1) return extent - 1;
    const i64 begin = i64{i} * extent / count;
    const i64 end = i64{i + 1} * extent / count;
    return static_cast<int>(begin + hash(seed, i) % static_cast<u32>(end - begin));
  }
};

// How far an honest kernel may be from the FP64 result, on standard normal inputs.
struct ErrorBound {
  Dtype out = Dtype::kF16;
  double accumulation = 0;  // Of alpha times the sum.

  // `terms` is the sum of the magnitudes that the epilogue adds.
  constexpr double tolerance(double expected, double terms) const {
    const double half_ulp = out == Dtype::kF16 ? 0x1p-11 : out == Dtype::kBf16 ? 0x1p-8 : 0x1p-24;
    const double subnormal = out == Dtype::kF16 ? 0x1p-25 : 0;
    const double before_rounding = accumulation + 0x1p-22 * terms;
    return before_rounding + half_ulp * ((expected < 0 ? -expected : expected) + before_rounding) + subnormal;
  }
};

}  // namespace tilehound::check
