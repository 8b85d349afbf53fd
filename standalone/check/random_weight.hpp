// A random packed weight, and the values that it stands for. Its scales are powers of two, so those are
// exact.
#pragma once

#include <bit>
#include <cmath>
#include <random>

#include "packed/pack.hpp"

namespace example {

struct RandomWeight {
  std::vector<char> packed;
  std::vector<float> dense;  // Row-major.
};

class WeightMaker {
  using Dtype = tilehound::Dtype;
  using Format = tilehound::packed::Format;

 public:
  // `type` is the one that the weight expands to.
  WeightMaker(const tilehound::packed::Tiling& tiling, Dtype type) : arrays_{tiling}, type_(type) {}

  RandomWeight make() {
    namespace packed = tilehound::packed;
    const packed::Layout layout = arrays_.layout();
    const Format format = arrays_.format;
    const size_t rows = size_t{1} * arrays_.matrices * arrays_.n;
    arrays_.type = type_;
    arrays_.group = format == Format::kE4m3Blocks ? packed::kScaleSquare : std::max(layout.group, 1);
    const size_t groups = layout.group > 0 ? rows * tilehound::ceil_div(arrays_.k, arrays_.group) : 0;

    std::vector<tilehound::u16> codes(rows * arrays_.k);
    std::vector<tilehound::u32> scale_bits(groups);
    std::vector<float> scales(groups);
    std::vector<unsigned char> zeros(groups, packed::kDefaultZero);
    std::vector<float> row_scales(rows, 1);
    arrays_.codes = codes.data();
    arrays_.scales = scale_bits.data();
    arrays_.zeros = zeros.data();
    arrays_.row_scales = row_scales.data();
    for (size_t i = 0; i < groups; ++i) {
      const int exponent = -2 - draw(2);
      scales[i] = std::ldexp(1.0F, exponent);
      arrays_.store(arrays_.scales, arrays_.scale_bytes(), i, scale_code(exponent));
      if (layout.zeros) zeros[i] = draw(16);
    }
    for (float& scale : row_scales) scale = layout.row_scales ? std::ldexp(1.0F, -draw(2)) : 1;

    std::vector<float> dense(codes.size());
    for (size_t i = 0; i < dense.size(); ++i) {
      const size_t row = i / arrays_.k;
      const size_t group = arrays_.scale_index(row / arrays_.n, row % arrays_.n, i % arrays_.k);
      const bool pruned = packed::is_sparse(format) && (i + i / 4 + row) % 4 < 2;
      const auto [code, value] = pruned ? Element{} : element();
      arrays_.store(arrays_.codes, arrays_.code_bytes(), i, code);
      dense[i] = (value - (packed::is_int4(format) ? zeros[group] : 0)) * (groups > 0 ? scales[group] : 1) *
                 row_scales[row];
    }
    return {packed::pack(arrays_), dense};
  }

 private:
  struct Element {
    int code = 0;
    float value = 0;
  };

  static int fraction_bits(Dtype type) {
    return type == Dtype::kF16 ? 10 : type == Dtype::kBf16 ? 7 : type == Dtype::kE4m3 ? 3 : 2;
  }
  static int sign_bit(Dtype type) { return 8 * tilehound::size_of(type) - 1; }
  static int power_of_two(Dtype type, int exponent) {
    const int bias = (1 << (sign_bit(type) - fraction_bits(type) - 1)) - 1;
    return (bias + exponent) << fraction_bits(type);
  }

  int draw(int choices) { return static_cast<int>(random_() % choices); }

  tilehound::u32 scale_code(int exponent) const {
    if (tilehound::packed::is_int4(arrays_.format)) return power_of_two(type_, exponent);
    if (tilehound::packed::is_mxfp4(arrays_.format)) return 127 + exponent;
    if (arrays_.format == Format::kNvfp4) return power_of_two(Dtype::kE4m3, exponent);
    return std::bit_cast<tilehound::u32>(std::ldexp(1.0F, exponent));
  }

  Element element() {
    constexpr float kFp4[] = {0, 0.5F, 1, 1.5F, 2, 3, 4, 6};
    const Format format = arrays_.format;
    const int nibble = draw(16);
    if (tilehound::packed::is_int4(format)) return {nibble, static_cast<float>(nibble)};
    if (tilehound::packed::is_fp4(format)) return {nibble, nibble < 8 ? kFp4[nibble] : -kFp4[nibble - 8]};
    const Dtype type = !tilehound::packed::has_fp8_codes(format) ? type_
                       : format == Format::kE5m2                 ? Dtype::kE5m2
                                                                 : Dtype::kE4m3;
    const int negative = draw(2);
    const int exponent = -draw(4);
    const int steps = 1 << fraction_bits(type);
    const int fraction = draw(steps);
    return {negative << sign_bit(type) | power_of_two(type, exponent) | fraction,
            std::ldexp((1.0F - 2 * negative) * (steps + fraction) / steps, exponent)};
  }

  tilehound::packed::Arrays arrays_;
  Dtype type_;
  std::mt19937 random_;
};

}  // namespace example
