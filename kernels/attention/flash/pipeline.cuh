// How the roles of a block wait for one another. Each thread walks these with an object of its own.
#pragma once

#include "attention/flash/block.cuh"
#include "ptx/barrier.cuh"
#include "ptx/shared.cuh"

namespace tilehound::flash {

// A buffer is full when all its bytes have landed, and empty when every warp that reads it has released it.
// The ring's stages come first, and then each warpgroup's Q.
__device__ __forceinline__ u32 full_barrier(u32 buffer) {
  return shared_address(kPlan.barrier_offset + 16 * buffer);
}
__device__ __forceinline__ u32 empty_barrier(u32 buffer) { return full_barrier(buffer) + 8; }

// A barrier that nobody arrives at. Waiting for the phase before its first returns at once.
constexpr u32 kIdleBuffer = Config::stages + Config::consumers;

// Left to itself, the assembler waits for a product before the arithmetic that was to hide it. It cannot see
// through this loop, so what `not_negative` depends on stays before it, and the wait after.
__device__ __forceinline__ void hold_instruction_order(float not_negative = 0) {
  ptx::wait(full_barrier(kIdleBuffer), !(not_negative < 0));
}

// Called by one thread.
__device__ __forceinline__ void init_barriers() {
#pragma unroll
  for (u32 buffer = 0; buffer <= kIdleBuffer; ++buffer) {
    ptx::init_barrier(full_barrier(buffer), 1);
    ptx::init_barrier(empty_barrier(buffer),
                      buffer < Config::stages ? kConsumerWarps * Config::cluster : kGroupWarps);
  }
  ptx::publish_barriers();
}

// The tiles of K and V, in the order of their use: K0, K1, V0, K2, V1, and so on across jobs.
class Ring {
 public:
  // The producer's side. A new barrier counts as having completed a phase of parity 1.
  __device__ u32 acquire() {
    ptx::wait(empty_barrier(stage_), parity_ ^ 1);
    ptx::arrive_and_expect(full_barrier(stage_), kPlan.stage_bytes);
    return advance();
  }

  // The peer releases stages by writing to this block, so it must not exit before that.
  __device__ void drain() {
    for (int i = 0; i < Config::stages; ++i, advance()) ptx::wait(empty_barrier(stage_), parity_ ^ 1);
  }

  // The consumers' side.
  __device__ u32 take() {
    ptx::wait(full_barrier(stage_), parity_);
    return advance();
  }

  static __device__ void release(u32 stage) {
    if constexpr (Config::cluster > 1) {
      if (lane_index() < Config::cluster)
        ptx::arrive_at_peer(ptx::peer_address(empty_barrier(stage), lane_index()));
    } else {
      if (lane_index() == 0) ptx::arrive(empty_barrier(stage));
    }
  }

  static __device__ u32 address(u32 stage) { return shared_address(stage * kPlan.stage_bytes); }

 private:
  __device__ u32 advance() {
    const u32 stage = stage_;
    if (++stage_ == Config::stages) {
      stage_ = 0;
      parity_ ^= 1;
    }
    return stage;
  }

  u32 stage_ = 0;
  u32 parity_ = 0;
};

// A block's jobs are numbered from 0. A warpgroup learns of each together with its Q, so the consumers do
// none of the scheduler's arithmetic, and need no registers to remember a job.
struct Announcements {
  static __device__ Job& job(u32 number) {
    return reinterpret_cast<Job*>(shared_memory + kPlan.job_offset)[number % kAnnouncedJobs];
  }

  // The producer's side. Returns the barrier on which the loads count their bytes.
  static __device__ u32 acquire(u32 number, u32 group, u32 bytes) {
    ptx::wait(empty_barrier(Config::stages + group), ~number & 1);
    ptx::arrive_and_expect(full_barrier(Config::stages + group), bytes);
    return full_barrier(Config::stages + group);
  }

  // The consumers' side.
  static __device__ const Job& take(u32 number, u32 group) {
    ptx::wait(full_barrier(Config::stages + group), number & 1);
    return job(number);
  }

  static __device__ void release_queries(u32 group) {
    if (lane_index() == 0) ptx::arrive(empty_barrier(Config::stages + group));
  }
};

// The right to start products goes round the warpgroups, so that one's softmax meets the others' products.
class Turn {
  static constexpr bool kTaken = Config::turns && Config::consumers > 1;

 public:
  __device__ explicit Turn(int group) : own_(1 + group), next_(own_ == Config::consumers ? 1 : own_ + 1) {
    if (own_ == Config::consumers) pass();
  }

  __device__ void await() const {
    if constexpr (kTaken) ptx::sync_group<2 * kGroupThreads>(own_);
  }

  __device__ void pass() const {
    if constexpr (kTaken) ptx::pass_group<2 * kGroupThreads>(next_);
  }

  // The last turn, after which nobody waits for the first warpgroup's.
  __device__ void pass_finally() const {
    if (own_ != Config::consumers) pass();
  }

 private:
  int own_;
  int next_;
};

}  // namespace tilehound::flash
