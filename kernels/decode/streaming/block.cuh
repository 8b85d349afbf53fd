// The constants of this config, a block's shared memory, and how its roles wait for one another.
#pragma once

#include "common/activations.cuh"
#include "common/stage_ring.cuh"
#include "decode/streaming/plan.h"
#include "ptx/convert.cuh"

namespace tilehound::streaming {

using common::warp_index;

constexpr DecodeKind kKind = Config::kind;
constexpr Plan kPlan(Config{}, kKind);
constexpr Dtype kType = kKind.type;
constexpr bool kWide = kPlan.wide;
constexpr bool kSeparateNorms = kPlan.separate_norms;
constexpr bool kPaged = kKind.paged;
constexpr bool kPacked = kKind.is_packed();
constexpr bool kFp8 = kKind.is_fp8();
constexpr bool kQuantised = kKind.is_quantised();
constexpr bool kRouted = kKind.is_routed();
constexpr packed::Layout kLayout(kKind.format);
constexpr int kStageBytes = kPlan.stage_bytes;
constexpr int kHeadSize = kKind.head_size;
constexpr int kQueryWidth = kKind.query_width();
constexpr int kKeyWidth = kKind.key_width();
constexpr int kQkvWidth = kQueryWidth + 2 * kKeyWidth;

// Weights, keys and values, in the order of their use, across phases and layers.
using Ring = common::StageRing<Config::stages, kStageBytes, kPlan.barrier_offset, 1>;

// How a token's keys are divided among attention's jobs.
struct TokenSplits {
  unsigned char token;
  unsigned char count;
  u16 first_job;  // A split token's jobs each leave a part, under their own numbers.
};

struct SmallShared {
  u16 queries[kPlan.pack][kHeadSize + 8];
  float new_value[kHeadSize];
  float new_logit[kTileColumns];
  float squares[kConsumerWarps];
  DecodeCursor cursors[Config::tile_tokens];
  TokenSplits splits[Config::tile_tokens];  // The token with the most keys first, so split ones lead.
  int split_token_count;
  int most_splits;
  int jobs;
  volatile u32 unread;
};
static_assert(kPlan.small_offset + sizeof(SmallShared) <= kPlan.barrier_offset);

// Of the layer at hand. A pair is a token and one of its experts.
struct Routing {
  static constexpr int kPairs = kRouted ? Config::tile_tokens * kKind.top : 1;

  float weights[kPairs];
  u16 choices[kPairs];
  int count;
  u16 experts[kPlan.most_experts + 1];  // Those that any token has chosen. The last tile may look past them.
};
static_assert(!kRouted || kPlan.routing_offset + sizeof(Routing) <= kPlan.launch.shared_bytes);

template <class T>
__device__ __forceinline__ T* in_shared(int offset) {
  return reinterpret_cast<T*>(common::shared_memory + offset);
}

__device__ __forceinline__ SmallShared& shared() { return *in_shared<SmallShared>(kPlan.small_offset); }
__device__ __forceinline__ Routing& routing() { return *in_shared<Routing>(kPlan.routing_offset); }

// What the compiler derives from it, it would keep in registers through all phases, and a wide product or
// head has none to spare.
__device__ __forceinline__ u32 thread_index() {
  u32 index = threadIdx.x;
  if constexpr (kWide || kHeadSize > 128) asm volatile("" : "+r"(index));
  __builtin_assume(index < kPlan.launch.threads);
  return index;
}

// In the tensor instruction's matrices, four lanes share a row, or a column of its second operand.
__device__ __forceinline__ int lane_index() { return thread_index() % 32; }
__device__ __forceinline__ int lane_group() { return lane_index() / 4; }
__device__ __forceinline__ int lane_in_group() { return thread_index() % 4; }

// Among the lanes that differ in the bits from kLowest up, and below kEnd.
template <int kLowest = 1, int kEnd = 32, class Join>
__device__ __forceinline__ float across_lanes(float value, Join join) {
#pragma unroll
  for (int bit = kLowest; bit < kEnd; bit *= 2) value = join(value, __shfl_xor_sync(~0U, value, bit));
  return value;
}

template <int kLowest = 1>
__device__ __forceinline__ float sum_across_lanes(float value) {
  return across_lanes<kLowest>(value, [](float a, float b) { return a + b; });
}

template <int kLowest = 1>
__device__ __forceinline__ float max_across_lanes(float value) {
  return across_lanes<kLowest>(value, [](float a, float b) { return fmaxf(a, b); });
}

enum NamedBarrier { kAllConsumers = 1, kAreaRefilled };

__device__ __forceinline__ void sync_consumers() { ptx::sync_group<kAllConsumers, kConsumerThreads>(); }

// An arrival can overtake the warp's loads from the stage, and a proxy fence would wait for its loads from
// global memory too. Storing something that depends on all that was `loaded` waits for just that.
__device__ __forceinline__ void release_stage(int stage, u32 loaded, int for_warps = 1) {
  shared().unread = loaded;
  __syncwarp();
  Ring::release_for(stage, for_warps);
}

__device__ __forceinline__ float inverse_rms(float squares, int count, const DecodeParams& params) {
  return rsqrtf(squares * (1.0F / count) + params.epsilon);
}

__device__ __forceinline__ float gated(float gate, float up) {
  using Activations = common::Activations<Dtype::kF32>;
  return (kKind.gelu ? Activations::gelu_tanh(gate) : Activations::silu(gate)) * up;
}

}  // namespace tilehound::streaming
