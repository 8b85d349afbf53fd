// Expands a packed tile into the register operand of mma or wgmma (sm_90). format.h has the layouts.
//
//   const Chunk<kFormat, kType> chunk(tile, index, origin);    // by a whole warp; loads all that it needs
//   chunk.expand(fragment, registers);                         // for each of its kFragments, with a constant
//
// `tile` may be in shared memory, and `origin` is where it lies in global memory. A weight is its code times
// its group's scale, rounded once to kType. Every sum must then be multiplied by row_factor(), which for some
// formats is a constant other than 1.
#pragma once

#include "packed/format.h"
#include "ptx/convert.cuh"
#include "ptx/pairs.cuh"

namespace tilehound::packed {

template <class T>
__device__ __forceinline__ T read_at(const char* tile, int offset) {
  return *reinterpret_cast<const T*>(tile + offset);
}

// Where a lane reads, in bytes. A kernel may work these out once, for a tile that lies at an offset.
template <Format kFormat>
struct Places {
  static constexpr int kPairBytes = Layout(kFormat).zeros ? 8 : kFormat == Format::kLossless ? 2 : 4;

  int tile = 0;
  int plane = tile + threadIdx.x % 32 * 16;
  int rest = tile + Layout(kFormat).scales_offset() +
             (is_sparse(kFormat) ? threadIdx.x % 32 * 4 : threadIdx.x % 32 / 4 * kPairBytes);
};

// Some weights come out smaller by a power of two, which saves an instruction for each.
constexpr int kInt4Shift = 32;
constexpr int kNvfp4Shift = 7;

// Of a strip's row, if the strip begins at `strip`. Only formats with row scales read it.
template <Format kFormat, Dtype kType>
__device__ __forceinline__ float row_factor(const char* strip, int k, int row) {
  if constexpr (!Layout(kFormat).row_scales)
    return is_int4(kFormat) && kType == Dtype::kBf16 ? 1ULL << kInt4Shift : 1;
  const float scale = reinterpret_cast<const float*>(strip + Layout(kFormat).row_scales_offset(k))[row];
  return kFormat == Format::kNvfp4 ? scale * (1 << kNvfp4Shift) : scale;
}

template <int kPlanes>
struct Planes {
  u32 words[4 * kPlanes];

  __device__ __forceinline__ Planes(const char* own, int first) {
#pragma unroll
    for (int i = 0; i < kPlanes; ++i) {
      const auto [x, y, z, w] = read_at<uint4>(own, (first + i) * kPlaneBytes);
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

template <bool kCondition>
struct When {};

template <Format kFormat, Dtype kType, class = When<true>>
class Chunk;

// In bf16, a code in the lowest bits is a subnormal number: the code times 2^-133. f16 lacks the range for
// that, and puts it under a constant exponent. The odd row's codes stay 4 bits further up.
template <Format kFormat, Dtype kType>
class Chunk<kFormat, kType, When<is_int4(kFormat)>> {
  static constexpr Layout kLayout{kFormat};
  static constexpr int kGroups = kLayout.group == 32 ? 2 : 1;
  static constexpr bool kSubnormal = kType == Dtype::kBf16;
  static constexpr u32 kExponents = kSubnormal ? 0 : 0x54006400;  // 64 and 1,024.

 public:
  static constexpr int kFragments = 4;

  __device__ __forceinline__ Chunk(const char* tile, int index, const char* /*origin*/,
                                   Places<kFormat> at = {})
      : codes_(tile + at.plane, index) {
#pragma unroll
    for (int i = 0; i < kGroups; ++i) {
      const int offset = at.rest + (index * 64 / kLayout.group + i) * 8 * at.kPairBytes;
      groups_[i] = kLayout.zeros ? read_at<uint2>(tile, offset)
                                 : uint2{read_at<u32>(tile, offset), 0x10001 * kDefaultZero};
    }
  }

  __device__ __forceinline__ void expand(int fragment, u32 (&registers)[4]) const {
    const auto [scales, zeros] = groups_[fragment * kGroups / kFragments];
    const u32 factors = kSubnormal ? ptx::multiply_pairs<kType>(scales, kUnits) : scales;
    // 8 times a scale is exact, so one fused instruction rounds as two would.
    constexpr bool kFused = kSubnormal && !kLayout.zeros;
    const u32 offsets = kFused ? ptx::multiply_pairs<kType>(scales, negated_power(3)) : placed(zeros);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u32 factor = ptx::both_halves(factors, i % 2 == 1);
      const u32 offset = ptx::both_halves(offsets, i % 2 == 1);
      registers[i] =
          kFused ? ptx::fuse_bf16_pairs(codes(fragment, i), factor, offset)
                 : ptx::multiply_pairs<kType>(ptx::subtract_pairs<kType>(codes(fragment, i), offset), factor);
    }
  }

  // If a chunk is within one group, the sums of a lane's two rows may be multiplied by its scales() instead.
  __device__ __forceinline__ void expand_unscaled(int fragment, u32 (&registers)[4]) const {
    static_assert(kGroups == 1);
    const u32 zeros = groups_[0].y;
    const u32 offsets = kSubnormal ? ptx::multiply_pairs<kType>(zeros, negated_power(133)) : placed(zeros);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u32 offset = ptx::both_halves(offsets, i % 2 == 1);
      registers[i] =
          kSubnormal ? ptx::fuse_bf16_pairs(codes(fragment, i), ptx::both_halves(kUnits, i % 2 == 1), offset)
                     : ptx::subtract_pairs<kType>(codes(fragment, i), offset);
    }
  }

  __device__ __forceinline__ float2 scales() const {
    return {ptx::widen<kType>(groups_[0].x), ptx::widen<kType>(groups_[0].x >> 16)};
  }

 private:
  static constexpr u32 kUnits = (127 + 133 - kInt4Shift) << 7 | (127 + 129 - kInt4Shift) << 23;

  static constexpr u32 negated_power(u32 exponent) {
    return 0x10001 * (0x8000 | (127 + exponent - kInt4Shift) << 7);
  }
  static __device__ u32 placed(u32 zeros) { return kExponents | __byte_perm(zeros, zeros << 4, 0x7610); }

  __device__ __forceinline__ u32 codes(int fragment, int reg) const {
    const bool odd = reg % 2 == 1;
    const u32 word = codes_.words[fragment] >> reg / 2 * 8;
    const u32 mask = odd ? 0x00f000f0 : 0x000f000f;
    return kSubnormal
               ? word & mask
               : ptx::mask_and_merge(word, mask, 0x10001 * (odd ? kExponents >> 16 : kExponents & 0xffff));
  }

  Planes<1> codes_;
  uint2 groups_[kGroups];
};

template <Format kFormat, Dtype kType>
class Chunk<kFormat, kType, When<is_fp4(kFormat)>> {
  static constexpr Layout kLayout{kFormat};
  static constexpr int kGroups = 64 / kLayout.group;
  // f16 lacks the range of mxfp4's scales.
  static constexpr Dtype kWorking = is_mxfp4(kFormat) ? Dtype::kBf16 : kType;
  using Pair = Halves<kWorking>;

 public:
  static constexpr int kFragments = 4;

  __device__ __forceinline__ Chunk(const char* tile, int index, const char* /*origin*/,
                                   Places<kFormat> at = {})
      : codes_(tile + at.plane, index) {
    // Each of a row's four lanes works out one of nvfp4's groups.
    const int own = kGroups == 4 ? threadIdx.x % 4 : 0;
    scales_ = read_at<u32>(tile, at.rest + 32 * (index * kGroups / 2 + own / 2)) >> own % 2 * 8;
    if constexpr (kGroups == 4) scales_ = scales_of(0);
  }

  __device__ __forceinline__ void expand(int fragment, u32 (&registers)[4]) const {
    const u32 scales = kGroups == 4 ? __shfl_sync(~0U, scales_, fragment, 4) : scales_of(fragment / 2);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      u32 pair = placed(codes_.words[fragment], i);
      if constexpr (kFormat == Format::kMxfp4Wide) pair = Pair::scaled(pair, Pair::kBias - 1);
      pair = ptx::multiply_pairs<kWorking>(pair, ptx::both_halves(scales, i % 2 == 1));
      registers[i] = kWorking == kType ? pair
                                       : ptx::narrow_pair<kType>(ptx::widen<kWorking>(pair),
                                                                 ptx::widen<kWorking>(pair >> 16));
    }
  }

 private:
  static __device__ __forceinline__ u32 placed(u32 word, int reg) {
    // One multiplication moves this one's sign by 1 and its magnitude by 6. The stray copies land on zeros.
    if (kWorking == Dtype::kBf16 && reg == 2) return (word & Pair::twice(0x4007)) * 66 & Pair::twice(0x81c0);
    return Pair::placed(word, fp4_sign_bit(reg), fp4_magnitude_bit(reg), 3, 1);
  }

  __device__ __forceinline__ u32 scales_of(int group) const {
    constexpr int kPlace = Pair::kFractionBits - (is_mxfp4(kFormat) ? 0 : 3);
    const u32 bits = Pair::shifted(scales_, kPlace - group * 8) & Pair::twice(0xff << kPlace);
    // Up to 2, a scale has room for the power of two that the codes lack.
    if constexpr (kFormat == Format::kMxfp4) return bits + Pair::twice((Pair::kBias - 1) << kPlace);
    if constexpr (kFormat == Format::kMxfp4Wide) {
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
  u32 scales_;
};

// The codes are finite.
template <Format kFormat, Dtype kType>
class Chunk<kFormat, kType, When<has_fp8_codes(kFormat)>> {
  static constexpr int kFractionBits = kFormat == Format::kE5m2 ? 2 : 3;
  static constexpr int kBias = kFormat == Format::kE5m2 ? 15 : 7;
  using Pair = Halves<kType>;

 public:
  static constexpr int kFragments = 4;

  __device__ __forceinline__ Chunk(const char* tile, int /*index*/, const char* /*origin*/,
                                   Places<kFormat> at = {})
      : codes_(tile + at.plane, 0),
        scale_(kFormat == Format::kE4m3Blocks ? read_at<float>(tile, at.tile + 2 * kPlaneBytes) : 1) {}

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

  __device__ __forceinline__ Chunk(const char* tile, int /*index*/, const char* origin,
                                   Places<Format::kLossless> at = {})
      : low_(tile + at.plane, 0) {
    const Planes<1> nibbles(tile + at.plane, 2);
    const u32 bases = read_at<u16>(tile, at.rest);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const u32 word = nibbles.words[i / 2];
      high_[i] = (__funnelshift_l(word, word, i % 2 * 4) & kHighBits) + __byte_perm(bases, 0, i % 2 * 0x1111);
    }
    const auto* exceptions = reinterpret_cast<const Exceptions*>(tile + at.tile + kBases + kStripRows);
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
class Chunk<kFormat, kType, When<is_sparse(kFormat)>> {
  static constexpr int kWords = kFormat == Format::kSparse ? 1 : 2;

 public:
  static constexpr int kFragments = 2;

  __device__ __forceinline__ Chunk(const char* tile, int /*index*/, const char* /*origin*/,
                                   Places<kFormat> at = {})
      : values_(tile + at.plane, 0) {
#pragma unroll
    for (int i = 0; i < kWords; ++i) metadata_[i] = read_at<u32>(tile, at.rest + 128 * i);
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
