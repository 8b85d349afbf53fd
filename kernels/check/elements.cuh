// Arrays whose type is known only at run time, so that one program checks every kind of problem.
#pragma once

#include "check/workbench.h"
#include "ptx/convert.cuh"

namespace tilehound::check {

__device__ inline u64 thread_index() { return u64{blockIdx.x} * blockDim.x + threadIdx.x; }
__device__ inline u64 thread_count() { return u64{gridDim.x} * blockDim.x; }

__device__ inline u32 load_bits(Dtype type, const void* array, i64 index) {
  if (size_of(type) == 2) return static_cast<const u16*>(array)[index];
  return size_of(type) == 4 ? static_cast<const u32*>(array)[index]
                            : static_cast<const unsigned char*>(array)[index];
}

// FP8 goes by way of f16, which every GPU converts: e5m2 is its upper byte, and e4m3 has an exponent that is
// one bit shorter and biased by 8 less.
__device__ inline float from_bits(Dtype type, u32 bits) {
  if (type == Dtype::kF16) return ptx::widen<Dtype::kF16>(bits);
  if (type == Dtype::kBf16) return ptx::widen<Dtype::kBf16>(bits);
  if (type == Dtype::kE5m2) return ptx::widen<Dtype::kF16>(bits << 8);
  if (type == Dtype::kE4m3) return 256 * ptx::widen<Dtype::kF16>((bits & 0x80) << 8 | (bits & 0x7f) << 7);
  return __uint_as_float(bits);
}

// For values within the type's range.
__device__ inline unsigned char to_fp8(Dtype type, float value) {
  const int dropped = type == Dtype::kE4m3 ? 7 : 8;
  const u32 half = ptx::narrow<Dtype::kF16>(type == Dtype::kE4m3 ? value / 256 : value);
  return (half >> 8 & 0x80) | ((half & 0x7fff) + (1U << (dropped - 1))) >> dropped;
}

__device__ inline float load(Dtype type, const void* array, i64 index) {
  return from_bits(type, load_bits(type, array, index));
}

__device__ inline void store(Dtype type, void* array, i64 index, float value) {
  if (type == Dtype::kF16) return ptx::store_element<Dtype::kF16>(array, index, value);
  if (type == Dtype::kBf16) return ptx::store_element<Dtype::kBf16>(array, index, value);
  if (size_of(type) == 4) return ptx::store_element<Dtype::kF32>(array, index, value);
  static_cast<unsigned char*>(array)[index] = to_fp8(type, value);
}

__device__ inline float rounded(Dtype type, float value) {
  if (type == Dtype::kF16) return ptx::widen<Dtype::kF16>(ptx::narrow<Dtype::kF16>(value));
  if (type == Dtype::kBf16) return ptx::widen<Dtype::kBf16>(ptx::narrow<Dtype::kBf16>(value));
  return value;
}

// Arithmetic never yields this NaN: the GPU's own has the sign bit clear.
__device__ inline bool is_poison(Dtype type, const void* array, i64 index) {
  if (type == Dtype::kF32) return static_cast<const u32*>(array)[index] == 0xffffffffU;
  return static_cast<const u16*>(array)[index] == 0xffff;
}

// A thread's wrong elements. They are reported once, at its end, because all of them may be wrong.
class Tally {
 public:
  __device__ Tally(Dtype type, const void* output, u64 tag = 0) : type_(type), output_(output), tag_(tag) {}

  __device__ void add(i64 index, double expected, double tolerance) {
    if (wrong_++ > 0) return;
    index_ = index;
    expected_ = expected;
    tolerance_ = tolerance;
  }

  __device__ void weigh(float error, float tolerance) {
    if (error <= tolerance && error > largest_error_ * tolerance) largest_error_ = error / tolerance;
  }

  __device__ void report(Findings* findings) const {
    // Floats that are not negative are ordered as their bits are.
    if (largest_error_ > findings->largest_error) {
      atomicMax(reinterpret_cast<int*>(&findings->largest_error), __float_as_int(largest_error_));
    }
    if (wrong_ == 0 || atomicAdd(&findings->wrong, wrong_) > 0) return;
    findings->index = index_ | tag_;
    findings->found = load(type_, output_, index_);
    findings->expected = expected_;
    findings->tolerance = tolerance_;
    findings->unwritten = is_poison(type_, output_, index_);
  }

 private:
  Dtype type_;
  const void* output_;
  u64 tag_;  // Bits of the reported index that say which of several outputs this is.
  u64 wrong_ = 0;
  i64 index_ = 0;
  double expected_ = 0;
  double tolerance_ = 0;
  float largest_error_ = 0;
};

}  // namespace tilehound::check
