// The inputs, expected values and error bound of the GEMM checks. Host and device both include it.
#pragma once

#include "check/workbench.h"
#include "gemm/launch.h"
#include "packed/codec.h"

namespace tilehound::check {

inline int count_bits(u32 bits) {
#ifdef __CUDA_ARCH__
  return __popc(bits);
#else
  return __builtin_popcount(bits);
#endif
}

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
  // FP8's tensor cores add 128 products in about 14 bits. So its spikes have the first and the last whole
  // block of 128 to themselves: 16 smaller ones in each, and zeros. Needs three such blocks.
  bool fp8 = false;     // Also for a packed B whose groups share a scale, or that is sparse.
  bool sparse = false;  // Two of every four elements of B are 0.

  // Lines are numbered through the whole batch.
  constexpr Line line(Side side, u64 index) const {
    const u32 bits = hash(seed, 4 * index + side);
    return {bits % kVectors, static_cast<int>(bits >> 30) * 2 - 3};
  }

  // Elements 32 * word and on of a vector; a set bit is -1.
  constexpr u32 signs(Side side, u32 vector, int word) const {
    return hash(~seed, (static_cast<u64>(word) * kVectors + vector) * 2 + side);
  }

  // False where the spikes are.
  constexpr bool counts(int index) const {
    const int width = fp8 ? kScaleBlock : 1;
    return !spikes || (index >= width && index / width != k / width - 1);
  }

  // Whether a sparse vector has this element.
  constexpr bool keeps(u32 vector, int index) const {
    constexpr u32 kPairs = 0xca9653;
    const u32 pair = counts(index) ? hash(seed + 3, u64{vector} << 32 | index / 4) % 6 : 0;
    return (kPairs >> (4 * pair + index % 4) & 1) != 0;
  }

  constexpr int element(Side side, Line line, int index) const {
    if (sparse && side == kB && !keeps(line.vector, index)) return 0;
    if (!counts(index)) {
      const int spike = !fp8 ? kSpike : index % kScaleBlock < 16 ? kSpike / 4 : 0;
      return line.scale * (side == kA || index < (fp8 ? kScaleBlock : 1) ? spike : -spike);
    }
    return (signs(side, line.vector, index / 32) >> (index % 32) & 1) != 0 ? -line.scale : line.scale;
  }

  // Of two vectors, 32 elements at a time. The spikes cancel, and are left out.
  int dot(u32 a_vector, u32 b_vector) const {
    const int end = spikes && !fp8 ? k - 1 : k;
    int sum = 0;
    for (int word = 0; word < ceil_div(end, 32); ++word) {
      u32 counted = end - 32 * word >= 32 ? ~0U : (1U << end % 32) - 1;
      if (!counts(32 * word)) counted &= fp8 ? 0 : ~1U;
      for (int i = 0; sparse && i < 32; ++i) counted &= keeps(b_vector, 32 * word + i) ? ~0U : ~(1U << i);
      const u32 negative = signs(kA, a_vector, word) ^ signs(kB, b_vector, word);
      sum += count_bits(counted) - 2 * count_bits(counted & negative);
    }
    return sum;
  }

  constexpr int c(u64 index) const { return static_cast<int>(hash(seed, 4 * index + 2) % 16) * 2 - 15; }
  constexpr int bias(u64 column) const { return static_cast<int>(hash(seed, 4 * column + 3) % 16) * 2 - 15; }
  constexpr float output_scale(Side side, u64 line) const {
    return static_cast<float>(static_cast<int>(hash(seed + 1, 2 * line + side) % 8) * 2 - 7) / 4;
  }

  // 2, 4 or 8. An FP8 operand holds its elements divided by their scales, so the sums stay the same.
  constexpr int input_scale(Side side, u64 index) const { return 2 << hash(seed + 2, 2 * index + side) % 3; }
};

// What a packed B holds. Awkward weights are random too, with the rare cases that would spoil a timing.
enum class Weights { kIntegers, kRandom, kAwkward };
constexpr int kListWordsOfStrip = 64;      // For a lossless B's exceptions.
constexpr int kPackedWriterThreads = 512;  // A block of 1,024 would have too few registers.

// A call on matrices without padding.
struct DenseGemm : GemmParams {
  GemmKind kind;
  u64 a_scale_count = 0;
  u64 b_scale_count = 0;
  const int* true_group_ends = nullptr;  // The checks' own copy, which the examinee is not given.
  bool halves_exchanged = false;         // The examinee was given the second half of a pair as the gate.
  Weights weights = Weights::kIntegers;
  IntegerInputs integers;  // Of a packed B. Random ones take only the seed.

  constexpr packed::Tiling tiling() const { return {kind.format, batch, n, k}; }
  constexpr int matrices() const { return kind.grouped ? 1 : batch; }  // Of A, C and D.

  // Where the scale of element `index` of a row of A, or of a column of B, is among that operand's.
  constexpr i64 scale_index(bool of_a, i64 matrix, int line, int index) const {
    const Scales& scales = of_a ? a_scales : b_scales;
    const i64 scale_line = !of_a && kind.has_block_scales() ? line / kScaleBlock : line;
    return matrix * scales.batch_stride + scale_line * scales.line_stride +
           i64{index / kScaleBlock} * scales.block_stride;
  }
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
    return rounded(expected, accumulation + 0x1p-22 * terms);
  }

  // For a value that may be off by `before_rounding`.
  constexpr double rounded(double expected, double before_rounding) const {
    const double half_ulp = out == Dtype::kF16 ? 0x1p-11 : out == Dtype::kBf16 ? 0x1p-8 : 0x1p-24;
    const double subnormal = out == Dtype::kF16 ? 0x1p-25 : 0;
    return before_rounding + half_ulp * ((expected < 0 ? -expected : expected) + before_rounding) + subnormal;
  }
};

}  // namespace tilehound::check
