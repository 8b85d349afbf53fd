// Chooses the experts of a routed MLP. Every block does that for itself, from the router's logits. The
// experts that any token has chosen then make one wide MLP, in which each token's gated activation is
// multiplied by its weight for that expert.
#pragma once

#include "common/best_keys.cuh"
#include "decode/streaming/work.cuh"

namespace tilehound::streaming {

constexpr int kOwnExperts = kRouted ? ceil_div(kKind.experts, 32) : 1;

// By a warp.
__device__ __forceinline__ void choose_experts(const Sublayer& sublayer, int token) {
  using common::kOut, common::own_index, common::value_of;
  const DecodeParams& params = sublayer.params;
  float logits[kOwnExperts];
  receive([&](Receiver& receiver) {
#pragma unroll
    for (int i = 0; i < kOwnExperts; ++i)
      logits[i] = receiver.one(sublayer.router_logits(token) + min(own_index(i), kKind.experts - 1));
  });
  u32 keys[kOwnExperts];
#pragma unroll
  for (int i = 0; i < kOwnExperts; ++i)
    keys[i] = own_index(i) < kKind.experts ? common::key_of(logits[i]) : kOut;

  common::Best own{};  // Lane j gets the j-th.
#pragma unroll 1
  for (int rank = 0; rank < kKind.top; ++rank) {
    const common::Best best = common::take_best(keys);
    if (lane_index() == rank) own = best;
  }
  const float largest = value_of(__shfl_sync(~0U, own.key, 0));
  const float weight = lane_index() < kKind.top ? __expf(value_of(own.key) - largest) : 0;
  float sum = weight;
#pragma unroll
  for (int i = 0; i < kOwnExperts; ++i)
    sum += params.renormalise || keys[i] == kOut ? 0 : __expf(logits[i] - largest);
  sum = sum_across_lanes(sum);

  if (lane_index() >= kKind.top) return;
  const int pair = token * kKind.top + lane_index();
  routing().choices[pair] = own.index;
  routing().weights[pair] = __fdividef(weight, sum);
  int* const choices = static_cast<int*>(params.scratch) + kFirstChoice;
  if (blockIdx.x == 0) choices[sublayer.layer_number() * params.tokens * kKind.top + pair] = own.index;
}

// In the order of their numbers. By a warp.
__device__ __forceinline__ void list_experts(int tokens) {
  u32 masks[kOwnExperts] = {};
#pragma unroll 1
  for (int pair = lane_index(); pair < tokens * kKind.top; pair += 32) {
    const u32 expert = routing().choices[pair];
#pragma unroll
    for (int i = 0; i < kOwnExperts; ++i) masks[i] |= u32{expert / 32 == i} << expert % 32;
  }
  int count = 0;
#pragma unroll
  for (int i = 0; i < kOwnExperts; ++i) {
    const u32 mask = __reduce_or_sync(~0U, masks[i]);
    if (mask >> lane_index() & 1)
      routing().experts[count + __popc(mask & (1U << lane_index()) - 1)] = common::own_index(i);
    count += __popc(mask);
  }
  if (lane_index() == 0) routing().count = count;
}

// An empty stage goes with it. When that is full, the producers are done with the last layer's list, and when
// it is released they may read the new one.
__device__ __forceinline__ void route(const Sublayer& sublayer, Ring& ring) {
  const int warp = thread_index() / 32;
#pragma unroll 1
  for (int token = warp; token < sublayer.params.tokens; token += kConsumerWarps) {
    choose_experts(sublayer, token);
    __syncwarp();
  }
  const int stage = ring.take();
  sync_consumers();
  if (warp == 0) list_experts(sublayer.params.tokens);
  sync_consumers();
  Ring::release(stage);
}

// An output of the gated product, times the token's weight for its expert. 0 if it has not chosen that one.
__device__ __forceinline__ float weighted(float value, int token, u32 output) {
  const u32 expert = routing().experts[output / kKind.intermediate];
  float weight = 0;
#pragma unroll
  for (int rank = 0; rank < kKind.top; ++rank) {
    const int pair = token * kKind.top + rank;
    weight = routing().choices[pair] == expert ? routing().weights[pair] : weight;
  }
  return weight == 0 ? 0 : weight * value;
}

}  // namespace tilehound::streaming
