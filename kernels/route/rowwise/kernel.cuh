// Routing with a warp for each token.
#pragma once

#include "common/best_keys.cuh"
#include "ptx/convert.cuh"
#include "ptx/grid.cuh"
#include "route/launch.h"

namespace tilehound::rowwise {

using common::key_of, common::kOut, common::own_index, common::take_best, common::value_of;

constexpr RouteKind kKind = Config::kind;
constexpr int kOwn = ceil_div(kKind.experts, 32);
constexpr int kGroupSize = kKind.experts / kKind.groups;

__device__ __forceinline__ int lane_index() { return threadIdx.x % 32; }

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
    for (int i = 0; i < kOwn; ++i) members[i] = own_index(i) / kGroupSize == group ? keys[i] : kOut;
    const float first = value_of(take_best(members).key);
    const float second = value_of(take_best(members).key);
    if (lane_index() == group) of_group[0] = key_of(first + (params.group_top > 1 ? second : 0));
  }
  u32 kept = 0;
  for (int i = 0; i < params.top_groups; ++i) kept |= 1U << take_best(of_group).index;
#pragma unroll
  for (int i = 0; i < kOwn; ++i) keys[i] = kept >> own_index(i) / kGroupSize % 32 & 1 ? keys[i] : kOut;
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
    const bool exists = own_index(i) < kKind.experts;
    logits[i] = exists ? ptx::load_element<kKind.type>(params.logits, token * params.stride + own_index(i))
                       : __uint_as_float(0xff800000);
    biases[i] = exists && params.bias != nullptr ? params.bias[own_index(i)] : 0;
  }
  float scores[kOwn];
  find_scores(logits, scores);
  // Scores that round to the same number still have logits that differ.
  const bool by_logits = kKind.groups == 1 && params.bias == nullptr;
  u32 keys[kOwn];
#pragma unroll
  for (int i = 0; i < kOwn; ++i)
    keys[i] = own_index(i) < kKind.experts ? key_of(by_logits ? logits[i] : scores[i] + biases[i]) : kOut;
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
