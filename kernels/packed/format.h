// How a packed weight [N, K] lies in memory. Host and device both include it.
//
// A weight is a list of strips of 16 rows. A strip is its tiles, in the order of K, and then any row scales.
// A tile has all that is needed to expand it. Whatever pads N or K is finite.
//
// A tile is in the order of the register operand of mma.m16n8k16, which is also a warp's part of wgmma's.
// A fragment is 16 of K, in four registers. Register r of lane l has
//
//   row 2 * (l / 4) + r % 2, and the columns 8 * (r / 2) + 2 * (l % 4) and the next.
//
// So the instruction's rows i and i + 8 are the strip's rows 2i and 2i + 1, and a lane's sums are neighbours
// in the result. A chunk is the fragments that meet 128 bytes of an activation's row. A tile begins with
// planes of 512 bytes, in which each lane has four words. Scales follow, with a pair of rows side by side.
//
//   int4       A plane is a chunk, and a word a fragment: nibble r is register r's first column, and nibble
//              r + 4 its second. Each group has, for each pair of rows, a word of two 16-bit scales, and then
//              any word of two 16-bit zero points.
//   mxfp4      The same planes, with a code's bits where the fp4_ functions say, in each half of the
//   nvfp4      word. Each two groups have a word for each pair of rows: the first group's scales are bytes 0
//              and 2. nvfp4's global scale is among the row scales.
//   FP8        Two words are a fragment. Each is two registers: the even row in bytes 1 and 3, and the odd
//   row
//              in bytes 0 and 2. With block scales, one float follows.
//   lossless   Two planes have the low bytes, in a word for each row of each fragment. A high byte is its
//   sign,
//              and up to 7 more than its row's base. The third plane has these four bits, in a word for each
//              fragment: kHighBits for the even row, and for the odd row the same after a left rotation by 4.
//              16 bases follow, and then the Exceptions.
//   2:4        A plane is a fragment of the sparse instruction, which is twice as deep. Its metadata follows,
//              in a word for each lane, or with FP8 in two.
//
// Weights are stored under a Format's number, so a layout never changes. Another one is another Format.
#pragma once

#include "common/types.h"

namespace tilehound::packed {

enum class Format : int {
  kDense,  // Not packed.
  kInt4G32,
  kInt4G64,
  kInt4G128,
  kInt4G32Zeros,
  kInt4G64Zeros,
  kInt4G128Zeros,
  kMxfp4,  // With scale bytes up to kLargestNarrowScale.
  kNvfp4,
  kE4m3,
  kE5m2,
  kE4m3Blocks,
  kLossless,
  kSparse,
  kSparseFp8,
  kMxfp4Wide,
};
constexpr int kFormats = static_cast<int>(Format::kMxfp4Wide) + 1;

constexpr int kStripRows = 16;
constexpr int kPlaneBytes = 512;
constexpr int kChunkBytes = 128;  // Of an activation's row.
constexpr int kDefaultZero = 8;
constexpr u32 kLargestNarrowScale = 128;

// By register, within half a word.
constexpr int fp4_sign_bit(int reg) { return reg == 0 ? 15 : reg == 1 ? 12 : reg == 2 ? 14 : 13; }
constexpr int fp4_magnitude_bit(int reg) { return reg == 3 ? 9 : 6 - 3 * reg; }

constexpr u32 kHighBits = 0x87878787;

// The high bytes of a lossless tile that its bases do not reach. An entry is 256 times its place, which is
// 32 * lane + 4 * word + byte among the lane's low bytes, plus the bits to flip. If there are more than
// kInline, the last of `entries` is instead the distance in words from the tile to a list of the rest. Those
// lists follow the weight's last strip.
struct alignas(16) Exceptions {
  static constexpr u32 kInline = 3;

  u32 count;
  u32 entries[kInline];

  static constexpr u32 listed(u32 count) { return count > kInline ? count - kInline + 1 : 0; }
};

constexpr bool is_int4(Format format) {
  return format >= Format::kInt4G32 && format <= Format::kInt4G128Zeros;
}
constexpr bool is_mxfp4(Format format) { return format == Format::kMxfp4 || format == Format::kMxfp4Wide; }
constexpr bool is_fp4(Format format) { return is_mxfp4(format) || format == Format::kNvfp4; }
constexpr bool has_fp8_codes(Format format) {
  return format >= Format::kE4m3 && format <= Format::kE4m3Blocks;
}
constexpr bool is_sparse(Format format) { return format == Format::kSparse || format == Format::kSparseFp8; }

struct Layout {
  int depth = 64;  // A tile's, along K.
  int chunks = 1;
  int planes = 2;
  int bytes = 0;
  int group = 0;  // The columns of a tile that share a scale; 0 if it has none.
  bool zeros = false;
  bool row_scales = false;  // A float for each row of a strip, by which its sums are multiplied.

  constexpr explicit Layout(Format format) {
    int rest = 0;
    if (is_int4(format) || is_fp4(format)) {
      const int variant = static_cast<int>(format) - static_cast<int>(Format::kInt4G32);
      depth = 128;
      chunks = 2;
      group = is_int4(format) ? 32 << variant % 3 : is_mxfp4(format) ? 32 : 16;
      zeros = is_int4(format) && variant >= 3;
      rest = depth / group * kStripRows * (zeros ? 4 : is_int4(format) ? 2 : 1);
    } else if (format == Format::kE4m3Blocks) {
      group = depth;
      rest = 16;
    } else if (format == Format::kLossless) {
      planes = 3;
      rest = kStripRows + sizeof(Exceptions);
    } else if (is_sparse(format)) {
      depth = format == Format::kSparse ? 64 : 128;
      rest = 2 * depth;
    }
    bytes = planes * kPlaneBytes + rest;
    row_scales = format == Format::kNvfp4 || format == Format::kE4m3 || format == Format::kE5m2;
  }

  constexpr int scales_offset() const { return planes * kPlaneBytes; }
  constexpr int tiles(int k) const { return ceil_div(k, depth); }
  constexpr i64 row_scales_offset(int k) const { return i64{tiles(k)} * bytes; }
  constexpr i64 strip_bytes(int k) const {
    return ceil_div<i64>(row_scales_offset(k) + (row_scales ? 4 * kStripRows : 0), 128) * 128;
  }
  // Without a lossless weight's lists.
  constexpr i64 matrix_bytes(int n, int k) const { return ceil_div(n, kStripRows) * strip_bytes(k); }
};

}  // namespace tilehound::packed
