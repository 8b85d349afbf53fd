// The basic types of every operation. Host and device both include it.
#pragma once

namespace tilehound {

using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

// kTf32 is an input that lies in memory as f32, and may be cut to 10 bits of fraction. kF32 may not.
enum class Dtype : int { kF16, kBf16, kF32, kTf32, kE4m3, kE5m2 };

constexpr bool is_fp8(Dtype type) { return type == Dtype::kE4m3 || type == Dtype::kE5m2; }
constexpr int bits_of(Dtype type) {
  return is_fp8(type) ? 8 : type == Dtype::kF32 || type == Dtype::kTf32 ? 32 : 16;
}
constexpr int size_of(Dtype type) { return bits_of(type) / 8; }

template <class T>
constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

// Division by a run-time constant, for dividends below 2^31, as a multiplication and a shift.
struct Divisor {
  u32 value = 1;
  u32 multiplier = 1U << 31;
  u32 shift = 31;

  constexpr Divisor() = default;
  constexpr explicit Divisor(u32 divisor) : value(divisor) {
    while ((1ULL << (shift - 31)) < divisor) ++shift;
    multiplier = static_cast<u32>(ceil_div<u64>(1ULL << shift, divisor));
  }
  constexpr u32 quotient(u32 dividend) const { return static_cast<u32>(u64{dividend} * multiplier >> shift); }
};

struct alignas(64) TensorMap {
  u64 opaque[16];
};

}  // namespace tilehound
