// Expands a packed tile into the register operand of mma or wgmma (sm_90). format.h has the layouts.
//
//   const Chunk<kFormat, kType> chunk(tile, index, origin);    // by a whole warp; loads all that it needs
//   chunk.expand(fragment, registers);                         // for each of its kFragments, with a constant
//
// `tile` may be in shared memory, and `origin` is where it lies in global memory. A weight is its code times
// its group's scale, rounded once to kType. With row scales, a sum must then be multiplied by row_factor().
#pragma once

#include "packed/format.h"
#include "ptx/convert.cuh"
#include "ptx/pairs.cuh"

namespace tilehound::packed {

template <class T>
__device__ __forceinline__ T read_at(const char* tile, int offset) {
  return *reinterpret_cast<const T*>(tile + offset);
}

__device__ __forceinline__ int own_pair_of_rows() { return threadIdx.x % 32 / 4; }

template <int kPlanes>
struct Planes {
  u32 words[4 * kPlanes];

  __device__ __forceinline__ Planes(const char* tile, int first) {
#pragma unroll
    for (int i = 0; i < kPlanes; ++i) {
      const auto [x, y, z, w] = read_at<uint4>(tile, (first + i) * kPlaneBytes + threadIdx.x % 32 * 16);
      words[4 * i] = x;
      words[4 * i + 1] = y;
      words[4 * i + 2] = z;
      words[4 * i + 3] = w;
    }
  }
};

// A narrow float's exponent and fraction, put under the lowest exponent bits of kType, are its value times a
// power of two. That holds for subnormal numbers too.
template <Dtype kType>
struct Halves {
  static constexpr int kFractionBits = kType == Dtype::kBf16 ? 7 : 10;
  static constexpr int kBias = kType == Dtype::kBf16 ? 127 : 15;
  static constexpr u32 kSigns = 0x80008000;

  static constexpr u32 twice(u32 half) { return half * 0x10001; }
  static constexpr u32 shifted(u32 bits, int left) { return left >= 0 ? bits << left : bits >> -left; }

  static __device__ __forceinline__ u32 scaled(u32 pair, int exponent) {
    return exponent == 0 ? pair
                         : ptx::multiply_pairs<kType>(pair, twice((kBias + exponent) << kFractionBits));
  }

  // In each half of `word`, a sign at one bit, and `width` bits from another that end in `fraction` bits.
  static __device__ __forceinline__ u32 placed(u32 word, int sign, int first, int width, int fraction) {
    const int target = kFractionBits - fraction;
    const u32 mask = twice(((1U << width) - 1) << target);
    if (15 - sign == target - first) return shifted(word, 15 - sign) & (kSigns | mask);
    return ptx::mask_and_merge(shifted(word, 15 - sign), kSigns, shifted(word, target - first) & mask);
  }
};

template <Format kFormat, Dtype kType>
class Chunk;

// A code under a constant exponent is that constant plus the code, exactly. f16 has room for two nibbles.
template <Format kFormat, Dtype kType>
requires(is_int4(kFormat)) class Chunk<kFormat, kType> {
  static constexpr Layout kLayout{kFormat};
  static constexpr int kGroups = kLayout.group == 32 ? 2 : 1;
  static constexpr int kOddShift = kType == Dtype::kF16 ? 4 : 0;
  static constexpr u32 kOffsets = kType == Dtype::kF16 ? 0x54006400 : 0x43004300;  // 64 and 1,024, or 128.

 public:
  static constexpr int kFragments = 4;

  __device__ __forceinline__ Chunk(const char* tile, int index, const char* /*origin*/)
      : codes_(tile, index) {
#pragma unroll
    for (int i = 0; i < kGroups; ++i) {
      const int slot = (index * 64 / kLayout.group + i) * 8 + own_pair_of_rows();
      if constexpr (kLayout.zeros) {
        groups_[i] = read_at<uint2>(tile, kLayout.scales_offset() + 8 * slot);
      } else {
        groups_[i] = {read_at<u32>(tile, kLayout.scales_offset() + 4 * slot), 0x10001 * kDefaultZero};
      }
    }
  }

  __device__ __forceinline__ void expand(int fragment, u32 (&registers)[4]) const {
    const auto [scales, zeros] = groups_[fragment * kGroups / kFragments];
    const u32 offsets = kOffsets | (kOddShift == 0 ? zeros : (zeros & 0xffff) | zeros >> 16 << 20);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const bool odd = i % 2 == 1;
      const int place = odd ? kOddShift : 0;
      const u32 codes = ptx::mask_and_merge(codes_.words[fragment] >> (4 * i - place), 0x000f000f << place,
                                            (odd ? kOffsets >> 16 : kOffsets & 0xffff) * 0x10001);
      registers[i] = ptx::multiply_pairs<kType>(
          ptx::subtract_pairs<kType>(codes, ptx::both_halves(offsets, odd)), ptx::both_halves(scales, odd));
    }
  }

 private:
  Planes<1> codes_;
  uint2 groups_[kGroups];
};

// nvfp4's weights come out smaller by this power of two, which saves a multiplication for each.
constexpr int kNvfp4Shift = 7;

template <Format kFormat>
__device__ __forceinline__ float row_factor(const char* strip, int k, int row) {
  const float scale = reinterpret_cast<const float*>(strip + Layout(kFormat).row_scales_offset(k))[row];
  return kFormat == Format::kNvfp4 ? scale * (1 << kNvfp4Shift) : scale;
}

template <Format kFormat, Dtype kType>
requires(is_fp4(kFormat)) class Chunk<kFormat, kType> {
  static constexpr Layout kLayout{kFormat};
  static constexpr int kGroups = 64 / kLayout.group;
  // f16 lacks the range of mxfp4's scales.
  static constexpr Dtype kWorking = kFormat == Format::kMxfp4 ? Dtype::kBf16 : kType;
  using Pair = Halves<kWorking>;

 public:
  static constexpr int kFragments = 4;

  __device__ __forceinline__ Chunk(const char* tile, int index, const char* /*origin*/)
      : codes_(tile, index) {
#pragma unroll
    for (int i = 0; i < kGroups / 2; ++i)
      scales_[i] = read_at<u32>(
          tile, kLayout.scales_offset() + 32 * (index * kGroups / 2 + i) + 4 * own_pair_of_rows());
  }

  __device__ __forceinline__ void expand(int fragment, u32 (&registers)[4]) const {
    const u32 scales = scales_of(fragment * kGroups / kFragments);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      u32 pair = Pair::placed(codes_.words[fragment], fp4_sign_bit(i), fp4_magnitude_bit(i), 3, 1);
      if constexpr (kFormat == Format::kMxfp4) pair = Pair::scaled(pair, Pair::kBias - 1);
      pair = ptx::multiply_pairs<kWorking>(pair, ptx::both_halves(scales, i % 2 == 1));
      registers[i] = kWorking == kType ? pair
                                       : ptx::narrow_pair<kType>(ptx::widen<kWorking>(pair),
                                                                 ptx::widen<kWorking>(pair >> 16));
    }
  }

 private:
  __device__ __forceinline__ u32 scales_of(int group) const {
    constexpr int kPlace = Pair::kFractionBits - (kFormat == Format::kMxfp4 ? 0 : 3);
    const u32 bits = Pair::shifted(scales_[group / 2], kPlace - group % 2 * 8) & Pair::twice(0xff << kPlace);
    if constexpr (kFormat == Format::kMxfp4) {
      // The byte 0 is a subnormal number. The byte 255 is NaN, and so is 0 times infinity.
      const u32 powers = ptx::larger_pairs(bits, Pair::twice(0x40));
      return ptx::fuse_bf16_pairs(powers, 0, powers);
    }
    constexpr int kOwn = Pair::kBias - 7;
    constexpr int kOfCodes = Pair::kBias - 1 - kNvfp4Shift;
    return kType == Dtype::kF16 ? Pair::scaled(bits, kOwn + kOfCodes)
                                : Pair::scaled(Pair::scaled(bits, kOwn), kOfCodes);
  }

  Planes<1> codes_;
  u32 scales_[kGroups / 2];
};

// The codes are finite.
template <Format kFormat, Dtype kType>
requires(has_fp8_codes(kFormat)) class Chunk<kFormat, kType> {
  static constexpr int kFractionBits = kFormat == Format::kE5m2 ? 2 : 3;
  static constexpr int kBias = kFormat == Format::kE5m2 ? 15 : 7;
  using Pair = Halves<kType>;

 public:
  static constexpr int kFragments = 4;

  __device__ __forceinline__ Chunk(const char* tile, int /*index*/, const char* /*origin*/)
      : codes_(tile, 0), scale_(kFormat == Format::kE4m3Blocks ? read_at<float>(tile, 2 * kPlaneBytes) : 1) {}

  __device__ __forceinline__ void expand(int fragment, u32 (&registers)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int first = i % 2 == 0 ? 8 : 0;
      const u32 pair =
          Pair::scaled(Pair::placed(codes_.words[2 * fragment + i / 2], first + 7, first, 7, kFractionBits),
                       Pair::kBias - kBias);
      registers[i] = kFormat != Format::kE4m3Blocks
                         ? pair
                         : ptx::narrow_pair<kType>(scale_ * ptx::widen<kType>(pair),
                                                   scale_ * ptx::widen<kType>(pair >> 16));
    }
  }

 private:
  Planes<2> codes_;
  float scale_;
};

template <Dtype kType>
class Chunk<Format::kLossless, kType> {
  static constexpr int kBases = Layout(Format::kLossless).scales_offset();

 public:
  static constexpr int kFragments = 4;

  __device__ __forceinline__ Chunk(const char* tile, int /*index*/, const char* origin) : low_(tile, 0) {
    const Planes<1> nibbles(tile, 2);
    const u32 bases = read_at<u16>(tile, kBases + 2 * own_pair_of_rows());
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const u32 word = nibbles.words[i / 2];
      high_[i] = (__funnelshift_l(word, word, i % 2 * 4) & kHighBits) + __byte_perm(bases, 0, i % 2 * 0x1111);
    }
    const auto* exceptions = reinterpret_cast<const Exceptions*>(tile + kBases + kStripRows);
    const u32 count = exceptions->count;
#pragma unroll 1
    for (u32 i = 0; i < count; ++i) {
      constexpr u32 kLast = Exceptions::kInline - 1;
      u32 entry = exceptions->entries[min(i, kLast)];
      if (i >= kLast && count > Exceptions::kInline)
        entry = reinterpret_cast<const u32*>(origin)[u64{entry} + i - kLast];
      const u32 word = entry / 1024 - threadIdx.x % 32 * 8;
      const u32 flipped = entry % 256 << entry / 256 % 4 * 8;
#pragma unroll
      for (u32 j = 0; j < 8; ++j) high_[j] ^= word == j ? flipped : 0;
    }
  }

  __device__ __forceinline__ void expand(int fragment, u32 (&registers)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int word = 2 * fragment + i % 2;
      registers[i] = __byte_perm(low_.words[word], high_[word], i < 2 ? 0x5140 : 0x7362);
    }
  }

 private:
  Planes<2> low_;
  u32 high_[8];
};

// A fragment's registers and metadata are as the sparse instructions take them, with the selector given.
template <Format kFormat, Dtype kType>
requires(is_sparse(kFormat)) class Chunk<kFormat, kType> {
  static constexpr int kWords = kFormat == Format::kSparse ? 1 : 2;

 public:
  static constexpr int kFragments = 2;

  __device__ __forceinline__ Chunk(const char* tile, int /*index*/, const char* /*origin*/)
      : values_(tile, 0) {
#pragma unroll
    for (int i = 0; i < kWords; ++i)
      metadata_[i] = read_at<u32>(tile, 2 * kPlaneBytes + 128 * i + threadIdx.x % 32 * 4);
  }

  __device__ __forceinline__ void expand(int fragment, u32 (&registers)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) registers[i] = values_.words[4 * fragment + i];
  }

  __device__ __forceinline__ u32 metadata(int fragment) const { return metadata_[fragment % kWords]; }
  static constexpr int selector(int fragment) { return kWords == 1 ? fragment : 0; }

 private:
  Planes<2> values_;
  u32 metadata_[kWords];
};

}  // namespace tilehound::packed
