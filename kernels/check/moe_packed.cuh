// Packed experts: writing random ones, and reading one weight back, both element by element.
#pragma once

#include "check/elements.cuh"
#include "check/moe.h"

namespace tilehound::check {

__device__ inline Dtype code_type(packed::Format format) {
  return format == packed::Format::kE5m2 ? Dtype::kE5m2 : Dtype::kE4m3;
}

// As packed::Tiling::write takes it.
struct RandomTile : packed::Tiling::Corner {
  const PackedFill& fill;

  __device__ u32 code(int i, int j) const {
    const u32 random = bits(0, i, column + j);
    return packed::has_fp8_codes(fill.tiling.format)
               ? to_fp8(code_type(fill.tiling.format), (random % 256 - 127.5F) / 20)
               : random % 16;
  }

  __device__ u32 scale(int i, int j) const {
    const packed::Format format = fill.tiling.format;
    const float value = factor(bits(1, format == packed::Format::kE4m3Blocks ? 0 : i, column + j));
    if (format == packed::Format::kNvfp4) return to_fp8(Dtype::kE4m3, value);
    if (!packed::is_int4(format))
      return __float_as_uint(value * size()) >> (packed::is_mxfp4(format) ? 23 : 0);
    return fill.type == Dtype::kF16 ? ptx::narrow<Dtype::kF16>(value * size())
                                    : ptx::narrow<Dtype::kBf16>(value * size());
  }

  __device__ u32 zero(int i, int j) const { return 6 + bits(2, i, column + j) % 4; }
  __device__ float row_scale(int i) const { return factor(bits(3, i, 0)) * size(); }
  // Only lossless weights have these two.
  __device__ u32 base(int) const { return 0; }
  __device__ u32* list(u32) const { return nullptr; }

  __device__ u32 bits(u32 purpose, int i, int place) const {
    return hash(hash(fill.seed + purpose, matrix * fill.tiling.n + row + i), place);
  }
  static __device__ float factor(u32 random) { return 0.5F + random * 0x1p-32F; }
  __device__ float size() const { return rsqrtf(fill.tiling.k) / 4; }
};

extern "C" __global__ void fill_packed(const __grid_constant__ PackedFill fill) {
  for (i64 tile = thread_index(); tile < fill.tiling.tiles(); tile += thread_count())
    fill.tiling.write(fill.weights, RandomTile{fill.tiling.corner(tile), fill});
}

__device__ __noinline__ double packed_weight(const PackedFill& fill, i64 expert, int n, int k) {
  const packed::Format format = fill.tiling.format;
  const packed::Layout layout(format);
  const packed::Tile tile = fill.tiling.tile_at(fill.weights, expert, n, k);
  const int i = n % packed::kStripRows;
  const int j = k % layout.depth;
  const u32 code = tile.code(i, j);
  const u32 scale = layout.group > 0 ? tile.scale(i, j) : __float_as_uint(1);
  float weight = 0;
  if (packed::is_int4(format)) {
    weight =
        (1.0F * code - (layout.zeros ? tile.zero(i, j) : packed::kDefaultZero)) * from_bits(fill.type, scale);
  } else if (packed::is_fp4(format)) {
    const float magnitude = code % 8 < 2 ? 0.5F * (code % 2) : (2 + code % 2) * 0.25F * (1 << code % 8 / 2);
    weight = (code < 8 ? magnitude : -magnitude) *
             (packed::is_mxfp4(format) ? __uint_as_float(scale << 23) : from_bits(Dtype::kE4m3, scale));
  } else {
    weight = from_bits(code_type(format), code) * __uint_as_float(scale);
  }
  return double{rounded(fill.type, weight)} *
         (layout.row_scales ? fill.tiling.row_scales_at(fill.weights, expert, n)[i] : 1);
}

}  // namespace tilehound::check
