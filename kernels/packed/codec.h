// Writes and reads a tile, element by element. Host and device both include it.
#pragma once

#include "packed/format.h"

namespace tilehound::packed {

// Rows and columns count from the tile's corner.
class Tile {
 public:
  constexpr Tile(Format format, void* bytes)
      : format_(format), layout_(format), words_(static_cast<u32*>(bytes)) {}

  // A Source has, for the `rows` and `columns` of the tile that lie within the weight:
  //
  //   u32 code(row, column)     4, 8 or 16 bits
  //   u32 scale(row, column)    the bits of its group's
  //   u32 zero(row, column)
  //   u32 base(row)             of a lossless row's high bytes, at most kHighestBase
  //   u32* list(words)          room for a lossless tile's further exceptions, after the tile
  //
  // Of four elements of a 2:4 weight, those after the second that is not zero are dropped.
  template <class Source>
  void write(const Source& source) const {
    for (int i = 0; i < layout_.bytes / 4; ++i) words_[i] = 0;
    if (is_sparse(format_)) return write_sparse(source);
    if (format_ == Format::kLossless) return write_lossless(source);
    for (int row = 0; row < source.rows; ++row) {
      u32 padding = 0;
      for (int column = 0; column < layout_.depth; ++column) {
        const bool inside = column < source.columns;
        if (layout_.group > 0 && column % layout_.group == 0 && inside) {
          put(scale_bits(row, column), source.scale(row, column));
          if (is_int4(format_)) padding = layout_.zeros ? source.zero(row, column) : kDefaultZero;
          if (layout_.zeros) put(zero_bits(row, column), padding);
        }
        put_code(row, column, inside ? source.code(row, column) : padding);
      }
    }
  }

  static constexpr u32 kHighestBase = 0x78;

  // The bits of a high byte that a row with this base gets wrong.
  static constexpr u32 misfit(u32 code, u32 base) {
    return (code >> 8 & 0x7f) ^ (base + (((code >> 8) - base) & 7));
  }

  template <class Source>
  static u32 count_exceptions(const Source& source) {
    u32 count = 0;
    for (int row = 0; row < source.rows; ++row) {
      const u32 base = source.base(row);
      for (int column = 0; column < source.columns; ++column)
        count += misfit(source.code(row, column), base) != 0;
    }
    return count;
  }

  static constexpr bool is_zero(Format format, u32 code) {
    return (code & (format == Format::kSparse ? 0x7fff : 0x7f)) == 0;
  }

  u32 code(int row, int column) const {
    const Seat seat(row, column);
    if (is_sparse(format_)) return sparse_code(row, column);
    if (format_ == Format::kLossless) return lossless_code(row, seat);
    if (is_fp4(format_)) return get(sign_bit(seat)) << 3 | get(code_bits(seat));
    return get(code_bits(seat));
  }
  u32 scale(int row, int column) const { return get(scale_bits(row, column)); }
  u32 zero(int row, int column) const { return get(zero_bits(row, column)); }

 private:
  // Within one word.
  struct Bits {
    int first;
    int count;
  };

  // Where the tensor instruction wants an element.
  struct Seat {
    int lane;
    int fragment;
    int reg;
    int half;

    constexpr Seat(int row, int column)
        : lane(row / 2 * 4 + column % 8 / 2),
          fragment(column / 16),
          reg(row % 2 + column % 16 / 8 * 2),
          half(column % 2) {}

    constexpr int lossless_place() const {
      return 32 * lane + 8 * fragment + reg % 2 * 4 + reg / 2 * 2 + half;
    }
  };

  void put(Bits bits, u32 value) const { words_[bits.first / 32] |= value << bits.first % 32; }
  u32 get(Bits bits) const { return words_[bits.first / 32] >> bits.first % 32 & ~0U >> (32 - bits.count); }

  // `word` counts a lane's through all planes.
  static constexpr int in_planes(int lane, int word) {
    return 8 * (word / 4 * kPlaneBytes + 16 * lane + word % 4 * 4);
  }
  constexpr int after_planes(int byte) const { return 8 * (layout_.scales_offset() + byte); }

  // Of an FP4 code all but the sign, and of a lossless one the low byte.
  constexpr Bits code_bits(Seat seat) const {
    const auto [lane, fragment, reg, half] = seat;
    if (is_int4(format_)) return {in_planes(lane, fragment) + 16 * half + 4 * reg, 4};
    if (is_fp4(format_)) return {in_planes(lane, fragment) + 16 * half + fp4_magnitude_bit(reg), 3};
    if (has_fp8_codes(format_))
      return {in_planes(lane, 2 * fragment + reg / 2) + 16 * half + 8 - reg % 2 * 8, 8};
    return {in_planes(lane, 2 * fragment + reg % 2) + 8 * (seat.lossless_place() % 4), 8};
  }

  static constexpr Bits sign_bit(Seat seat) {
    return {in_planes(seat.lane, seat.fragment) + 16 * seat.half + fp4_sign_bit(seat.reg), 1};
  }

  constexpr Bits scale_bits(int row, int column) const {
    const int group = column / layout_.group;
    if (is_fp4(format_)) return {after_planes(group / 2 * 32 + 2 * row + group % 2), 8};
    if (!is_int4(format_)) return {after_planes(0), 32};
    return {after_planes((8 * group + row / 2) * (layout_.zeros ? 8 : 4) + row % 2 * 2), 16};
  }
  constexpr Bits zero_bits(int row, int column) const { return {scale_bits(row, column).first + 32, 16}; }

  void put_code(int row, int column, u32 code) const {
    const Seat seat(row, column);
    if (is_fp4(format_)) put(sign_bit(seat), code >> 3);
    put(code_bits(seat), is_fp4(format_) ? code & 7 : code);
  }

  // Of a lossless high byte: its lowest three bits from bit 0, or its sign at bit 7.
  static constexpr Bits high_bits(Seat seat, int bit) {
    const int rotated = 8 * (seat.lossless_place() % 4) + bit + seat.reg % 2 * 28;
    return {in_planes(seat.lane, 8 + seat.fragment) + rotated % 32, bit == 0 ? 3 : 1};
  }

  Exceptions& exceptions() const {
    return *reinterpret_cast<Exceptions*>(words_ + after_planes(kStripRows) / 32);
  }

  u32& exception(u32 index) const {
    constexpr u32 kLast = Exceptions::kInline - 1;
    Exceptions& all = exceptions();
    return index < kLast || all.count <= Exceptions::kInline
               ? all.entries[index]
               : words_[u64{all.entries[kLast]} + index - kLast];
  }

  template <class Source>
  void write_lossless(const Source& source) const {
    exceptions().count = count_exceptions(source);
    if (const u32 listed = Exceptions::listed(exceptions().count); listed > 0)
      exceptions().entries[Exceptions::kInline - 1] = static_cast<u32>(source.list(listed) - words_);
    u32 next = 0;
    for (int row = 0; row < source.rows; ++row) {
      const u32 base = source.base(row);
      put({after_planes(row), 8}, base);
      for (int column = 0; column < source.columns; ++column) {
        const Seat seat(row, column);
        const u32 code = source.code(row, column);
        put(code_bits(seat), code & 0xff);
        put(high_bits(seat, 0), ((code >> 8) - base) & 7);
        put(high_bits(seat, 7), code >> 15);
        if (const u32 flipped = misfit(code, base); flipped != 0)
          exception(next++) = 256 * seat.lossless_place() + flipped;
      }
    }
  }

  u32 lossless_code(int row, Seat seat) const {
    u32 high = get(high_bits(seat, 7)) << 7 | (get(high_bits(seat, 0)) + get({after_planes(row), 8}));
    for (u32 i = 0; i < exceptions().count; ++i) {
      if (static_cast<int>(exception(i) / 256) == seat.lossless_place()) high ^= exception(i) % 256;
    }
    return high << 8 | get(code_bits(seat));
  }

  // The `kept`-th of the two values that stand for four columns, and their two indices.
  constexpr Bits sparse_value_bits(int row, int column, int kept) const {
    const int width = format_ == Format::kSparse ? 16 : 8;
    const int bit = (column / 4 * 2 + kept) * width;  // Along the row, without its zeros.
    return {in_planes(row / 2 * 4 + bit / 32 % 4, bit / 128 * 2 + row % 2) + bit % 32, width};
  }

  constexpr Bits sparse_index_bits(int row, int column) const {
    if (format_ == Format::kSparse)
      return {after_planes(4 * (row / 2 * 4 + column / 16)) + row % 2 * 16 + column % 16 / 4 * 4, 4};
    const int lane = row / 2 * 4 + row % 2 + column % 64 / 32 * 2;
    return {after_planes(column / 64 * 128 + 4 * lane) + column % 32 / 4 * 4, 4};
  }

  // The indices must rise, also in the padding.
  template <class Source>
  void write_sparse(const Source& source) const {
    for (int row = 0; row < kStripRows; ++row) {
      for (int first = 0; first < layout_.depth; first += 4) {
        int kept = 0;
        for (int i = 0; i < 4 && kept < 2; ++i) {
          const u32 code = row < source.rows && first + i < source.columns ? source.code(row, first + i) : 0;
          if (is_zero(format_, code) && i < 2 + kept) continue;
          put(sparse_value_bits(row, first, kept), code);
          put(sparse_index_bits(row, first), i << 2 * kept++);
        }
      }
    }
  }

  u32 sparse_code(int row, int column) const {
    const u32 indices = get(sparse_index_bits(row, column));
    for (int kept = 0; kept < 2; ++kept) {
      if (static_cast<int>(indices >> 2 * kept & 3) == column % 4)
        return get(sparse_value_bits(row, column, kept));
    }
    return 0;
  }

  Format format_;
  Layout layout_;
  u32* words_;
};

// A weight's tiles, numbered in the order of memory.
struct Tiling {
  Format format = Format::kDense;
  int matrices = 1;
  int n = 0;
  int k = 0;

  struct Corner {
    i64 matrix;
    int row;
    int column;
    int rows;  // Those of the tile that lie within the weight.
    int columns;
  };

  constexpr Layout layout() const { return Layout(format); }
  constexpr i64 strips() const { return ceil_div(n, kStripRows); }
  constexpr i64 tiles() const { return matrices * strips() * layout().tiles(k); }
  constexpr i64 bytes() const { return matrices * layout().matrix_bytes(n, k); }

  constexpr Corner corner(i64 tile) const {
    const int depth = layout().depth;
    const i64 strip = tile / layout().tiles(k);
    const int row = static_cast<int>(strip % strips()) * kStripRows;
    const int column = static_cast<int>(tile % layout().tiles(k)) * depth;
    return {strip / strips(), row, column, n - row < kStripRows ? n - row : kStripRows,
            k - column < depth ? k - column : depth};
  }

  char* strip_at(void* packed, i64 matrix, int row) const {
    return static_cast<char*>(packed) + (matrix * strips() + row / kStripRows) * layout().strip_bytes(k);
  }
  Tile tile_at(void* packed, i64 matrix, int row, int column) const {
    return {format, strip_at(packed, matrix, row) + i64{column / layout().depth} * layout().bytes};
  }
  float* row_scales_at(void* packed, i64 matrix, int row) const {
    return reinterpret_cast<float*>(strip_at(packed, matrix, row) + layout().row_scales_offset(k));
  }

  // The source is a Corner too, and also has `float row_scale(row)`. A strip's first tile brings its end.
  template <class Source>
  void write(void* packed, const Source& source) const {
    tile_at(packed, source.matrix, source.row, source.column).write(source);
    if (source.column > 0) return;
    float* const rest = row_scales_at(packed, source.matrix, source.row);
    for (int i = 0; i < (layout().strip_bytes(k) - layout().row_scales_offset(k)) / 4; ++i)
      rest[i] = layout().row_scales && i < source.rows ? source.row_scale(i) : 0;
  }
};

}  // namespace tilehound::packed
