// The constants of this config, a block's memory, and how its roles and the blocks wait for one another.
#pragma once

#include "common/stage_ring.cuh"
#include "decode/streaming/plan.h"
#include "ptx/convert.cuh"
#include "ptx/counter.cuh"

namespace tilehound::streaming {

using common::warp_index;

constexpr DecodeKind kKind = Config::kind;
constexpr Plan kPlan(Config{}, kKind);
constexpr Dtype kType = kKind.type;
constexpr int kHeadSize = kKind.head_size;
constexpr int kQueryWidth = kKind.query_width();
constexpr int kKeyWidth = kKind.key_width();
constexpr int kQkvWidth = kQueryWidth + 2 * kKeyWidth;

// Weights, keys and values, in the order of their use, across phases and layers.
using Ring = common::StageRing<Config::stages, kStageBytes, kPlan.barrier_offset, 1>;

struct SmallShared {
  u16 queries[kPlan.pack][kHeadSize + 8];
  float new_value[kHeadSize];
  float new_logit[kTileColumns];
  float squares[kConsumerWarps];
  DecodeCursor cursors[Config::tile_tokens];
  volatile u32 unread;
};
static_assert(kPlan.small_offset + sizeof(SmallShared) <= kPlan.barrier_offset);

template <class T>
__device__ __forceinline__ T* in_shared(int offset) {
  return reinterpret_cast<T*>(common::shared_memory + offset);
}

__device__ __forceinline__ SmallShared& shared() { return *in_shared<SmallShared>(kPlan.small_offset); }

template <class T>
__device__ __forceinline__ T* in_scratch(const DecodeParams& params, int offset) {
  return reinterpret_cast<T*>(static_cast<char*>(params.scratch) + offset);
}

// In the tensor instruction's matrices, four lanes share a row, or a column of its second operand.
__device__ __forceinline__ int lane_index() { return threadIdx.x % 32; }
__device__ __forceinline__ int lane_group() { return lane_index() / 4; }
__device__ __forceinline__ int lane_in_group() { return threadIdx.x % 4; }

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

__device__ __forceinline__ void sync_consumers() { ptx::sync_group<1, kConsumerThreads>(); }

// An arrival can overtake the warp's loads from the stage, and a proxy fence would wait for its loads from
// global memory too. Storing something that depends on all that was `loaded` waits for just that.
__device__ __forceinline__ void release_stage(int stage, u32 loaded) {
  shared().unread = loaded;
  __syncwarp();
  Ring::release(stage);
}

__device__ __forceinline__ float inverse_rms(float squares, int count, const DecodeParams& params) {
  return rsqrtf(squares * (1.0F / count) + params.epsilon);
}

// Between two phases, for the consumers of all blocks. The producers never wait for it, so DRAM stays busy.
class GridBarrier {
 public:
  __device__ explicit GridBarrier(const DecodeParams& params) : arrivals_(in_scratch<u32>(params, 0)) {}

  // Ends this block's phase.
  __device__ __forceinline__ void arrive() {
    wait();  // Or one block's two arrivals could stand in for another's one.
    sync_consumers();
    if (is_delegate()) ptx::count_up(arrivals_);
    expected_ += gridDim.x;
    pending_ = true;
  }

  // Returns once all that the blocks wrote in the previous phase can be read.
  __device__ __forceinline__ void wait() {
    if (!pending_) return;
    if (is_delegate()) ptx::wait_for_count(arrivals_, expected_);
    sync_consumers();
    pending_ = false;
  }

 private:
  // The last warp has the least to do around a barrier.
  static __device__ bool is_delegate() { return threadIdx.x == kConsumerThreads - 1; }

  u32* arrivals_;
  u32 expected_ = 0;
  bool pending_ = false;
};

}  // namespace tilehound::streaming
