// The ring of shared-memory stages between a block's producers and its consumers (sm_90).
#pragma once

#include "common/block.cuh"
#include "ptx/barrier.cuh"
#include "ptx/shared.cuh"

namespace tilehound::common {

// Each role walks the ring with an object of its own. A stage is full when all its bytes have landed. It is
// empty when every warp that reads it has released it, in each of the kPeers blocks that get it by multicast.
// The stages begin shared memory, and their barriers take 16 bytes each from kBarrierOffset on.
template <int kStages, int kStageBytes, int kBarrierOffset, int kPeers>
class StageRing {
 public:
  // Called by one thread.
  static __device__ void init_barriers(u32 producer_arrivals, u32 consumer_warps) {
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) {
      ptx::init_barrier(full_barrier(stage), producer_arrivals);
      ptx::init_barrier(empty_barrier(stage), consumer_warps * kPeers);
    }
  }

  __device__ int stage() const { return stage_; }
  __device__ u32 stage_address() const { return shared_address(stage_ * kStageBytes); }

  __device__ void advance() {
    if (++stage_ == kStages) {
      stage_ = 0;
      parity_ ^= 1;
    }
  }

  __device__ void skip(u32 stages) {
    const u32 end = stage_ + stages;
    stage_ = end % kStages;
    parity_ ^= end / kStages % 2;
  }

  // A producer's side. A new barrier counts as having completed a phase of parity 1, so the first lap does
  // not wait.
  __device__ void wait_until_empty() const { ptx::wait(empty_barrier(stage_), parity_ ^ 1); }
  __device__ u32 full_barrier() const { return full_barrier(stage_); }

  // Returns the barrier on which its loads count their bytes.
  __device__ u32 acquire(u32 bytes) const {
    wait_until_empty();
    ptx::arrive_and_expect(full_barrier(), bytes);
    return full_barrier();
  }

  // Peers release stages by writing to this block, so it must not exit before they have.
  __device__ void drain() {
    for (int i = 0; i < kStages; ++i, advance()) wait_until_empty();
  }

  // The consumers' side.
  __device__ void wait_until_full() const { ptx::wait(full_barrier(), parity_); }

  // Waits for the next stage, and moves past it.
  __device__ int take() {
    wait_until_full();
    const int taken = stage_;
    advance();
    return taken;
  }

  // By a whole warp. The peers' ranks count from `first_peer`.
  static __device__ void release(int stage, u32 first_peer = 0) {
    const int lane = threadIdx.x % 32;
    if constexpr (kPeers > 1) {
      if (lane < kPeers) ptx::arrive_at_peer(ptx::peer_address(empty_barrier(stage), first_peer + lane));
    } else {
      if (lane == 0) ptx::arrive(empty_barrier(stage));
    }
  }

  // The same in the place of several warps, where the others skip the stage.
  static __device__ void release_for(int stage, u32 warps) {
    static_assert(kPeers == 1);
    if (threadIdx.x % 32 < warps) ptx::arrive(empty_barrier(stage));
  }

 private:
  static __device__ u32 full_barrier(int stage) { return shared_address(kBarrierOffset + 8 * stage); }
  static __device__ u32 empty_barrier(int stage) { return full_barrier(kStages + stage); }

  int stage_ = 0;
  u32 parity_ = 0;
};

}  // namespace tilehound::common
