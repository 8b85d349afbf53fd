// The packed weights of the GEMM checks. They are functions of a seed, so no dense copy is kept. Groups that
// are neighbours have other scales and zero points.
#pragma once

#include "check/elements.cuh"
#include "check/gemm.h"
#include "packed/codec.h"

namespace tilehound::check {

using packed::Format;

// One tile's, as packed::Tiling::write takes them. Inlined, they would take long to compile.
class WeightSource : public packed::Tiling::Corner {
 public:
  __device__ WeightSource(const DenseGemm& gemm, const Corner& corner)
      : Corner(corner), gemm_(gemm), format_(gemm.kind.format) {}

  __device__ __noinline__ float row_scale(int i) const {
    if (!packed::Layout(format_).row_scales) return 1;
    const u32 bits = hash(seed() + 1, line(i));
    if (!is_random()) return format_ == Format::kNvfp4 ? 1 << bits % 2 : 1 << bits % 3;
    return (format_ == Format::kNvfp4 ? 0.25F : 1.0F / 64) * (1 + fraction(bits));
  }

  __device__ u32 zero(int i, int j) const {
    if (!packed::Layout(format_).zeros) return packed::kDefaultZero;
    return is_random() ? group_bits(i, j) % 16 : 6 + group_bits(i, j) / 256 % 4;
  }

  __device__ __noinline__ u32 scale(int i, int j) const {
    const u32 bits = group_bits(i, j);
    const float spike = is_random() || gemm_.integers.counts(column + j) ? 1 : IntegerInputs::kSpike / 4;
    const float power = spike * (1 << bits % 3) / 2;
    if (packed::is_int4(format_))
      return bits_of(is_random() ? (1 + fraction(bits)) / 8 : spike / (1 + bits % 2));
    if (packed::is_mxfp4(format_)) return __float_as_uint(is_random() ? power / 4 : power) >> 23;
    if (format_ == Format::kNvfp4)
      return is_random() ? bits % 0x48 : to_fp8(Dtype::kE4m3, power / row_scale(i));
    return __float_as_uint(is_random() ? (1 + fraction(bits)) / 64 : 1 << bits % 3);
  }

  __device__ __noinline__ u32 code(int i, int j) const {
    return is_random() ? random_code(i, j) : exact_code(i, j);
  }

  // The high bytes of 1 and 3 are in reach, but not those of a spike.
  __device__ u32 base(int i) const {
    return is_random() ? 0x39 : 0x3c - (type() == Dtype::kBf16 ? line(i) % 3 : 0);
  }

  // Only a strip's first and last tiles have lists.
  __device__ u32* list(u32 /*words*/) const {
    const packed::Tiling tiling = gemm_.tiling();
    u32* const lists =
        reinterpret_cast<u32*>(static_cast<char*>(const_cast<void*>(gemm_.b)) + tiling.bytes());
    return lists + (matrix * tiling.strips() + row / packed::kStripRows) * kListWordsOfStrip +
           (column > 0) * kListWordsOfStrip / 2;
  }

  // Before the row's scale.
  __device__ float weight(int i, int j) const {
    const float plain = packed::is_int4(format_)  ? static_cast<float>(code(i, j)) - zero(i, j)
                        : packed::is_fp4(format_) ? from_fp4(code(i, j))
                                                  : from_bits(code_type(), code(i, j));
    return rounded(type(), plain * scale_value(i, j));
  }

 private:
  __device__ u32 seed() const { return gemm_.integers.seed; }
  __device__ bool is_random() const { return gemm_.weights != Weights::kIntegers; }
  __device__ Dtype type() const { return gemm_.kind.b_type(); }
  __device__ Dtype code_type() const {
    return !packed::has_fp8_codes(format_) ? type() : format_ == Format::kE5m2 ? Dtype::kE5m2 : Dtype::kE4m3;
  }
  __device__ i64 line(int i) const { return matrix * gemm_.n + row + i; }
  static __device__ float fraction(u32 bits) { return (bits >> 9) * 0x1p-23F; }

  __device__ u32 bits_of(float value) const {
    if (is_fp8(code_type())) return to_fp8(code_type(), value);
    return type() == Dtype::kF16 ? ptx::narrow<Dtype::kF16>(value) : ptx::narrow<Dtype::kBf16>(value);
  }

  static __device__ float from_fp4(u32 code) {
    const u32 halves = 0xc8643210U >> 4 * (code % 8) & 15;
    return (code < 8 ? 0.5F : -0.5F) * halves;
  }

  __device__ u32 group_bits(int i, int j) const {
    const packed::Layout layout(format_);
    const int width = layout.group > 0 ? layout.group : layout.depth;
    const bool by_rows = packed::is_int4(format_) || packed::is_fp4(format_);
    return hash(hash(seed() + 2, line(by_rows ? i : 0)), (column + j) / width);
  }

  __device__ float scale_value(int i, int j) const {
    if (packed::is_int4(format_)) return from_bits(type(), scale(i, j));
    if (packed::is_mxfp4(format_)) return __uint_as_float(scale(i, j) << 23);
    if (format_ == Format::kNvfp4) return from_bits(Dtype::kE4m3, scale(i, j));
    return format_ == Format::kE4m3Blocks ? __uint_as_float(scale(i, j)) : 1;
  }

  __device__ u32 exact_code(int i, int j) const {
    const IntegerInputs& inputs = gemm_.integers;
    float value = inputs.element(IntegerInputs::kB, inputs.line(IntegerInputs::kB, line(i)), column + j);
    value /= scale_value(i, j) * row_scale(i);
    if (is_fp8(type()))
      value /= inputs.input_scale(IntegerInputs::kB, gemm_.scale_index(false, matrix, row + i, column + j));
    if (packed::is_int4(format_)) return static_cast<int>(value) + zero(i, j);
    if (!packed::is_fp4(format_)) return bits_of(value);
    u32 code = 0;
    while (code < 15 && from_fp4(code) != value) ++code;
    return code;
  }

  __device__ u32 random_code(int i, int j) const {
    const u32 bits = hash(hash(seed() + 3, line(i)), column + j);
    // Weights with a mean would multiply one direction of a decoding step's errors at each layer. So a row
    // without zero points has one of its negative codes raised by 8.
    if (packed::is_int4(format_) && !packed::Layout(format_).zeros && bits % 16 == line(i) % 8)
      return bits % 16 + 8;
    if (packed::is_int4(format_) || packed::is_fp4(format_)) return bits % 16;
    const float nearly_normal = (bits % 2048 + bits / 2048 % 2048 + bits / 2048 / 2048 * 2 - 3070.0F) / 1024;
    const u32 code = bits_of(packed::has_fp8_codes(format_) ? 48 * nearly_normal : nearly_normal);
    if (packed::is_sparse(format_)) return gemm_.integers.keeps(hash(seed(), line(i)), column + j) ? code : 0;
    if (format_ != Format::kLossless) return code;

    // As in real weights, one tile in eight has an exception.
    const u32 draw = group_bits(0, j);
    const u32 place = 64 * i + j;
    const bool outlier = place == draw % 16384 || place == draw / 16384 % 16384 ||
                         (gemm_.weights == Weights::kAwkward && column + j == 0);
    return (code & 0x80ff) | (outlier ? 0x41 : min(max(code >> 8 & 0x7f, 0x39U), 0x40U)) << 8;
  }

  const DenseGemm& gemm_;
  Format format_;
};

__device__ __forceinline__ void write_weights(const DenseGemm& gemm) {
  const packed::Tiling tiling = gemm.tiling();
  for (i64 tile = thread_index(); tile < tiling.tiles(); tile += thread_count())
    tiling.write(const_cast<void*>(gemm.b), WeightSource(gemm, tiling.corner(tile)));
}

// The element of B that a kernel is to multiply by, and what it is then to multiply the sum by.
__device__ __noinline__ float2 weight_at(const DenseGemm& gemm, i64 matrix, int row, int column) {
  const int i = row % packed::kStripRows;
  const int j = column % gemm.tiling().layout().depth;
  const WeightSource source(gemm, {matrix, row - i, column - j});
  return {source.weight(i, j), source.row_scale(i)};
}

}  // namespace tilehound::check
