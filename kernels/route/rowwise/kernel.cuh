// Routing with a warp for each token. Lane l holds the experts l, l + 32 and so on, and the best are taken
// one by one, with two reductions each.
#pragma once

#include "ptx/convert.cuh"
#include "ptx/grid.cuh"
#include "route/launch.h"

namespace tilehound::rowwise {

constexpr RouteKind kKind = Config::kind;
constexpr int kOwn = ceil_div(kKind.experts, 32);
constexpr int kGroupSize = kKind.experts / kKind.groups;

__device__ __forceinline__ int lane_index() { return threadIdx.x % 32; }
__device__ __forceinline__ int own_expert(int i) { return 32 * i + lane_index(); }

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
  Best own{keys[0], own_expert(0)};
#pragma unroll
  for (int i = 1; i < kCount; ++i) {
    if (keys[i] > own.key) own = {keys[i], own_expert(i)};
  }
  const u32 key = __reduce_max_sync(~0U, own.key);
  const int index = __reduce_min_sync(~0U, own.key == key ? own.index : kMaxRoutedExperts);
#pragma unroll
  for (int i = 0; i < kCount; ++i) keys[i] = own_expert(i) == index ? kOut : keys[i];
  return {key, index};
}

__device__ __forceinline__ float warp_sum(float value) {
#pragma unroll
  for (int bit = 1; bit < 32; bit *= 2) value += __shfl_xor_sync(~0U, value, bit);
  return value;
}

__device__ __forceinline__ void find_scores(const float (&logits)[kOwn], float (&scores)[kOwn]) {
  if constexpr (kKind.sigmoid) {
#pragma unroll
    for (int i = 0; i < kOwn; ++i) scores[i] = 1 / (1 + expf(-logits[i]));
  } else {
    float largest = logits[0];
#pragma unroll
    for (const float logit : logits) largest = fmaxf(largest, logit);
    largest = value_of(__reduce_max_sync(~0U, key_of(largest)));
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) sum += scores[i] = expf(logits[i] - largest);
    const float inverse = 1 / warp_sum(sum);
#pragma unroll
    for (float& score : scores) score *= inverse;
  }
}

__device__ __forceinline__ void keep_best_groups(u32 (&keys)[kOwn], const RouteParams& params) {
  u32 of_group[1] = {kOut};
#pragma unroll
  for (int group = 0; group < kKind.groups; ++group) {
    u32 members[kOwn];
#pragma unroll
    for (int i = 0; i < kOwn; ++i) members[i] = own_expert(i) / kGroupSize == group ? keys[i] : kOut;
    const float first = value_of(take_best(members).key);
    const float second = value_of(take_best(members).key);
    if (lane_index() == group) of_group[0] = key_of(first + (params.group_top > 1 ? second : 0));
  }
  u32 kept = 0;
  for (int i = 0; i < params.top_groups; ++i) kept |= 1U << take_best(of_group).index;
#pragma unroll
  for (int i = 0; i < kOwn; ++i) keys[i] = kept >> own_expert(i) / kGroupSize % 32 & 1 ? keys[i] : kOut;
}

__device__ __forceinline__ void store(const RouteParams& params, i64 pair, int expert, float weight) {
  if (params.wide_ids) {
    static_cast<i64*>(params.ids)[pair] = expert;
  } else {
    static_cast<int*>(params.ids)[pair] = expert;
  }
  if (params.weight_type == Dtype::kF32) return ptx::store_element<Dtype::kF32>(params.weights, pair, weight);
  if (params.weight_type == Dtype::kF16) return ptx::store_element<Dtype::kF16>(params.weights, pair, weight);
  ptx::store_element<Dtype::kBf16>(params.weights, pair, weight);
}

extern "C" __device__ const RouteLaunch tilehound_launch{
    .kind = kKind, .threads = 32 * Config::warps, .block_tokens = Config::warps};

extern "C" __global__ void __launch_bounds__(32 * Config::warps, 1)
    tilehound_kernel(const __grid_constant__ RouteParams params) {
  const i64 token = blockIdx.x * Config::warps + threadIdx.x / 32;
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  if (token >= params.tokens) return;

  float logits[kOwn];
  float biases[kOwn];
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    const bool exists = own_expert(i) < kKind.experts;
    logits[i] = exists ? ptx::load_element<kKind.type>(params.logits, token * params.stride + own_expert(i))
                       : __uint_as_float(0xff800000);
    biases[i] = exists && params.bias != nullptr ? params.bias[own_expert(i)] : 0;
  }
  float scores[kOwn];
  find_scores(logits, scores);
  // Scores that round to the same number still have logits that differ.
  const bool by_logits = kKind.groups == 1 && params.bias == nullptr;
  u32 keys[kOwn];
#pragma unroll
  for (int i = 0; i < kOwn; ++i)
    keys[i] = own_expert(i) < kKind.experts ? key_of(by_logits ? logits[i] : scores[i] + biases[i]) : kOut;
  if constexpr (kKind.groups > 1) keep_best_groups(keys, params);

  int expert = 0;  // Lane j gets the j-th.
#pragma unroll 1
  for (int slot = 0; slot < params.top; ++slot) {
    const int best = take_best(keys).index;
    if (lane_index() == slot) expert = best;
  }
  float weight = 0;
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    const float score = __shfl_sync(~0U, scores[i], expert % 32);
    if (expert / 32 == i && lane_index() < params.top) weight = score;
  }
  if (params.renormalise) weight /= warp_sum(weight) + 1e-20F;
  if (lane_index() < params.top)
    store(params, token * params.top + lane_index(), expert, weight * params.scale);
}

}  // namespace tilehound::rowwise
