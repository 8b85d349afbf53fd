// Takes the largest of a warp's values one by one, with two reductions each. Lane l holds the values l, l +
// 32 and so on.
#pragma once

#include "common/types.h"

namespace tilehound::common {

__device__ __forceinline__ int own_index(int i) { return 32 * i + threadIdx.x % 32; }

// Keys are in the order of their values, with NaN below all, and below that what is out of the running.
constexpr u32 kOut = 0;

__device__ __forceinline__ u32 key_of(float value) {
  const u32 bits = __float_as_uint(value + 0.0F);  // Without a negative zero.
  return value != value ? 1 : bits >> 31 ? ~bits : bits | 1U << 31;
}

__device__ __forceinline__ float value_of(u32 key) {
  return __uint_as_float(key >> 31 ? key ^ 1U << 31 : ~key);
}

struct Best {
  u32 key;
  int index;
};

// Puts it out of the running. A tie goes to the lowest index.
template <int kCount>
__device__ __forceinline__ Best take_best(u32 (&keys)[kCount]) {
  Best own{keys[0], own_index(0)};
#pragma unroll
  for (int i = 1; i < kCount; ++i) {
    if (keys[i] > own.key) own = {keys[i], own_index(i)};
  }
  const u32 key = __reduce_max_sync(~0U, own.key);
  const int index = __reduce_min_sync(~0U, own.key == key ? own.index : 32 * kCount);
#pragma unroll
  for (int i = 0; i < kCount; ++i) keys[i] = own_index(i) == index ? kOut : keys[i];
  return {key, index};
}

}  // namespace tilehound::common
