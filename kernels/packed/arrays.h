// Packs a weight from row-major arrays of its codes and scales, and gives those back. The host and the device
// run the same code.
#pragma once

#include "packed/codec.h"

namespace tilehound::packed {

constexpr int kScaleSquare = 128;

enum class Fault : u32 { kCode, kNotFinite, kTooDense, kScale, kZero, kRowScale };

// What a pass over a weight finds.
struct Survey {
  static constexpr u64 kSound = ~0ULL;

  u64 first_fault = kSound;  // 8 times the index of its element, plus the Fault.
  u64 listed = 0;            // Words in the lists of a lossless weight's exceptions.

  void note(i64 element, Fault fault) {
    const u64 found = 8 * static_cast<u64>(element) + static_cast<u32>(fault);
#ifdef __CUDA_ARCH__
    atomicMin(&first_fault, found);
#else
    if (found < first_fault) first_fault = found;
#endif
  }

  // Returns where they begin.
  u64 list(u64 words) {
#ifdef __CUDA_ARCH__
    return atomicAdd(&listed, words);
#else
    return (listed += words) - words;
#endif
  }
};

struct Arrays : Tiling {
  Dtype type = Dtype::kBf16;  // Of int4's scales.
  int group = 1;              // The columns that share one of `scales`: whole groups of the layout, or all.
  void* codes = nullptr;
  void* scales = nullptr;
  unsigned char* zeros = nullptr;
  float* row_scales = nullptr;
  void* packed = nullptr;
  Survey* survey = nullptr;

  constexpr int code_bytes() const {
    return format == Format::kLossless || format == Format::kSparse ? 2 : 1;
  }
  constexpr int scale_bytes() const { return is_int4(format) ? 2 : is_fp4(format) ? 1 : 4; }

  constexpr i64 scale_index(i64 matrix, int row, int column) const {
    const int height = format == Format::kE4m3Blocks ? kScaleSquare : 1;
    return (matrix * ceil_div(n, height) + row / height) * ((k - 1) / group + 1) + column / group;
  }

  static u32 load(const void* array, int bytes, i64 index) {
    if (bytes == 1) return static_cast<const unsigned char*>(array)[index];
    return bytes == 2 ? static_cast<const u16*>(array)[index] : static_cast<const u32*>(array)[index];
  }

  static void store(void* array, int bytes, i64 index, u32 bits) {
    if (bytes == 1) static_cast<unsigned char*>(array)[index] = static_cast<unsigned char>(bits);
    if (bytes == 2) static_cast<u16*>(array)[index] = static_cast<u16>(bits);
    if (bytes == 4) static_cast<u32*>(array)[index] = bits;
  }
};

// One tile's part of the arrays, as Tiling::write takes it.
class ArraySource : public Tiling::Corner {
 public:
  ArraySource(const Arrays& arrays, i64 tile) : Corner(arrays.corner(tile)), arrays_(arrays) {}

  u32 code(int i, int j) const { return Arrays::load(arrays_.codes, arrays_.code_bytes(), element(i, j)); }
  u32 scale(int i, int j) const {
    return Arrays::load(arrays_.scales, arrays_.scale_bytes(), scale_index(i, j));
  }
  u32 zero(int i, int j) const { return arrays_.zeros[scale_index(i, j)]; }
  float row_scale(int i) const { return arrays_.row_scales[line(i)]; }

  // The lowest of those that reach the most elements. Such a one has an element at its top.
  u32 base(int i) const {
    u32 best = 0;
    int most = 0;
    for (u32 top = next_high_byte(i, 0x80); top < 0x80; top = next_high_byte(i, top)) {
      const u32 candidate = top < 7 ? 0 : top - 7;
      int reached = 0;
      int left = 0;
      for (int j = 0; j < columns; ++j) {
        reached += static_cast<int>(Tile::misfit(code(i, j), candidate) == 0);
        left += static_cast<int>((code(i, j) >> 8 & 0x7f) < top);
      }
      if (reached >= most) best = candidate;
      if (reached >= most) most = reached;
      if (left < most) break;
    }
    return best;
  }

  u32* list(u32 words) const {
    return reinterpret_cast<u32*>(static_cast<char*>(arrays_.packed) + arrays_.bytes()) +
           arrays_.survey->list(words);
  }

  void survey() const {
    if (arrays_.format == Format::kLossless) {
      if (const u32 listed = Exceptions::listed(Tile::count_exceptions(*this)); listed > 0)
        arrays_.survey->list(listed);
      return;
    }
    for (int i = 0; i < rows; ++i) {
      for (int j = 0; j < columns; ++j) {
        if (Fault fault{}; is_at_fault(i, j, fault)) return arrays_.survey->note(element(i, j), fault);
      }
    }
  }

 private:
  i64 line(int i) const { return matrix * arrays_.n + row + i; }
  i64 element(int i, int j) const { return line(i) * arrays_.k + column + j; }
  i64 scale_index(int i, int j) const { return arrays_.scale_index(matrix, row + i, column + j); }

  // The largest of a row's below `limit`, without the sign; 0x80 or more if there is none.
  u32 next_high_byte(int i, u32 limit) const {
    int largest = -1;
    for (int j = 0; j < columns; ++j) {
      const u32 high = code(i, j) >> 8 & 0x7f;
      if (high<limit&& static_cast<int>(high)> largest) largest = static_cast<int>(high);
    }
    return static_cast<u32>(largest);
  }

  static constexpr bool has_all(u32 bits, u32 mask) { return (bits & mask) == mask; }

  bool is_bad_scale(u32 bits) const {
    if (is_int4(arrays_.format))
      return (bits & 0x7fff) >= (arrays_.type == Dtype::kF16 ? 0x7c00 : (127 + 26) << 7);
    if (arrays_.format == Format::kMxfp4) return bits > kLargestNarrowScale;
    if (arrays_.format == Format::kNvfp4) return bits >= 0x7f;
    return arrays_.format == Format::kE4m3Blocks && has_all(bits, 0x7f800000);
  }

  bool is_at_fault(int i, int j, Fault& fault) const {
    const Format format = arrays_.format;
    const Layout layout(format);
    const auto found = [&](bool wrong, Fault which) {
      fault = which;
      return wrong;
    };
    if (is_sparse(format)) {
      int values = 0;
      for (int next = j; j % 4 == 0 && next < j + 4 && next < columns; ++next)
        values += static_cast<int>(!Tile::is_zero(format, code(i, next)));
      return found(values > 2, Fault::kTooDense);
    }
    const bool begins_group = layout.group > 0 && j % layout.group == 0;
    return (has_fp8_codes(format)
                ? found(has_all(code(i, j), format == Format::kE5m2 ? 0x7c : 0x7f), Fault::kNotFinite)
                : found(code(i, j) > 15, Fault::kCode)) ||
           found(begins_group && is_bad_scale(scale(i, j)), Fault::kScale) ||
           found(begins_group && layout.zeros && zero(i, j) > 15, Fault::kZero) ||
           found(layout.row_scales && j == 0 &&
                     has_all(Arrays::load(arrays_.row_scales, 4, line(i)), 0x7f800000),
                 Fault::kRowScale);
  }

  const Arrays& arrays_;
};

// Fills those of the arrays that are not null.
inline void unpack_element(const Arrays& arrays, i64 element) {
  const Layout layout = arrays.layout();
  const i64 line = element / arrays.k;
  const i64 matrix = line / arrays.n;
  const int row = static_cast<int>(line - matrix * arrays.n);
  const int column = static_cast<int>(element - line * arrays.k);
  const Tile tile = arrays.tile_at(arrays.packed, matrix, row, column);
  const int i = row % kStripRows;
  const int j = column % layout.depth;
  if (arrays.codes != nullptr) Arrays::store(arrays.codes, arrays.code_bytes(), element, tile.code(i, j));
  if (layout.row_scales && arrays.row_scales != nullptr && column == 0)
    arrays.row_scales[line] = arrays.row_scales_at(arrays.packed, matrix, row)[i];
  if (layout.group == 0 || column % arrays.group != 0) return;
  const i64 index = arrays.scale_index(matrix, row, column);
  if (arrays.scales != nullptr) Arrays::store(arrays.scales, arrays.scale_bytes(), index, tile.scale(i, j));
  if (layout.zeros && arrays.zeros != nullptr)
    arrays.zeros[index] = static_cast<unsigned char>(tile.zero(i, j));
}

}  // namespace tilehound::packed
