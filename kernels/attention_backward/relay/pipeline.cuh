// The buffers and barriers through which a block's threads hand work to one another.
#pragma once

#include "attention_backward/relay/block.cuh"
#include "common/stage_ring.cuh"

namespace tilehound::relay {

// A slot is the place in the block's `kRing`-th ring of the `number`-th thing that goes through it. Rings
// advance with the block's steps or with its jobs, so a role needs only to count those.
template <int kRing, int kStages, int kStageBytes, int kOffset>
class Slot : public common::StageRing<kStages, kStageBytes, kPlan.barrier_offset + 32 * kRing, 1> {
 public:
  __device__ explicit Slot(u32 number) { this->skip(number); }

  __device__ u32 offset() const { return kOffset + this->stage() * kStageBytes; }
  // Returns its offset once it is full.
  __device__ u32 wait() const { return this->wait_until_full(), offset(); }
  __device__ void release_by_warp() const { Slot::release(this->stage()); }
  __device__ void release_by_thread() const { ptx::arrive(this->full_barrier() + 8 * kStages); }
};

// A tile of Q comes with its log-sum-exp, and one of dO with its delta.
template <int kRing, int kStages, int kFirstStage>
struct StepSlot : Slot<kRing, kStages, kPlan.stage_bytes, kFirstStage * kPlan.stage_bytes> {
  using StepSlot::Slot::Slot;

  __device__ u32 stats_address() const {
    return shared_address(kPlan.stats_offset + (kFirstStage + this->stage()) * kStatsBytes);
  }
};

using QuerySlot = StepSlot<0, kQueryStages, 0>;
using GradientSlot = StepSlot<1, kPlan.gradient_stages, kQueryStages>;
using KeySlot = Slot<2, kPlan.key_stages, kPlan.key_bytes, kPlan.key_offset>;
using ValueSlot = Slot<3, 1, kPlan.key_bytes, kPlan.value_offset>;
using JobSlot = Slot<4, 2, sizeof(Job), kPlan.job_offset>;
constexpr int kAfterRings = kPlan.barrier_offset + 32 * 5;

__device__ __forceinline__ Job& job_at(u32 number) {
  return *reinterpret_cast<Job*>(common::shared_memory + JobSlot(number).offset());
}

__device__ __forceinline__ u32 ds_offset(u32 step) { return kPlan.ds_offset + step % 2 * kPlan.ds_bytes; }

// A phase ends when all consumers have written one step's dS, and have done with the step's before.
__device__ __forceinline__ u32 exchange_barrier() { return shared_address(kAfterRings); }

// What a warpgroup does with a piece of dQ.
enum Handling : u32 { kPassOn, kFinish, kFinishWithSum };

// The buffer through which a warpgroup's pieces of dQ go to its relay thread.
struct Handover {
  u32 group;

  __device__ u32 buffer() const { return shared_address(kPlan.piece_offset + group * kPieceBytes); }
  // The relay has set the handling, and the buffer is free or holds the earlier key tiles' sum.
  __device__ u32 ready_barrier() const { return shared_address(kAfterRings + 8 + 8 * group); }
  __device__ u32 written_barrier() const { return shared_address(kAfterRings + 24 + 8 * group); }
  __device__ volatile Handling& handling() const {
    return reinterpret_cast<Handling*>(common::shared_memory + kAfterRings + 40)[group];
  }
};

// Called by one thread.
__device__ __forceinline__ void init_barriers() {
  QuerySlot::init_barriers(1, kConsumerWarps);
  GradientSlot::init_barriers(1, kConsumerWarps);
  KeySlot::init_barriers(1, kConsumerWarps);
  ValueSlot::init_barriers(1, kConsumerWarps);
  JobSlot::init_barriers(1, kConsumerWarps + kGroups);
  ptx::init_barrier(exchange_barrier(), kConsumerWarps);
  for (u32 group = 0; group < kGroups; ++group) {
    ptx::init_barrier(Handover{group}.ready_barrier(), 1);
    ptx::init_barrier(Handover{group}.written_barrier(), kGroupWarps);
  }
  ptx::publish_barriers();
}

}  // namespace tilehound::relay
