// The ring of shared-memory stages between the producers and the consumers.
#pragma once

#include "gemm/hopper/block.cuh"
#include "ptx/barrier.cuh"
#include "ptx/shared.cuh"

namespace tilehound::hopper {

// Each role walks the ring with a Pipeline of its own. A stage is full when all its bytes have landed. It is
// empty when every warp that reads it, in every peer, has released it.
class Pipeline {
 public:
  // All blocks that work on the same steps. Those in this block's row and column would not do: a block that
  // lies outside D waits for no load, and could release a stage twice before a slower one releases it once.
  static constexpr int kPeers = Tiles::kClusterTiles;

  // Called by one thread.
  static __device__ void init_barriers() {
#pragma unroll
    for (int stage = 0; stage < Config::stages; ++stage) {
      ptx::init_barrier(full_barrier(stage), kProducerWarps + 32 * (kPlan.producer_warps - kProducerWarps));
      ptx::init_barrier(empty_barrier(stage), kTileWarps * kPeers);
    }
  }

  __device__ int stage() const { return stage_; }
  __device__ u32 stage_address() const { return shared_address(stage_ * kPlan.stage_bytes); }

  __device__ void advance() {
    if (++stage_ == Config::stages) {
      stage_ = 0;
      parity_ ^= 1;
    }
  }

  __device__ void skip(u32 steps) {
    const u32 end = stage_ + steps;
    stage_ = end % Config::stages;
    parity_ ^= end / Config::stages % 2;
  }

  // A producer's side. A new barrier counts as having completed a phase of parity 1, so the first lap does
  // not wait.
  __device__ void wait_until_empty() const { ptx::wait(empty_barrier(stage_), parity_ ^ 1); }
  __device__ u32 full_barrier() const { return full_barrier(stage_); }

  // Returns the barrier on which its loads count their bytes.
  __device__ u32 acquire(u32 bytes) const {
    wait_until_empty();
    ptx::arrive_and_expect(full_barrier(stage_), bytes);
    return full_barrier(stage_);
  }

  // Peers release stages by writing to this block, so it must not exit before they have.
  __device__ void drain() {
    for (int i = 0; i < Config::stages; ++i, advance()) wait_until_empty();
  }

  // The consumers' side.
  __device__ void wait_until_full() const { ptx::wait(full_barrier(stage_), parity_); }

  static __device__ void release(int stage) {
    if constexpr (kMulticasts) {
      if (lane_index() < kPeers)
        ptx::arrive_at_peer(ptx::peer_address(empty_barrier(stage), peer(lane_index())));
    } else {
      if (lane_index() == 0) ptx::arrive(empty_barrier(stage));
    }
  }

 private:
  static __device__ u32 full_barrier(int stage) { return shared_address(kPlan.barrier_offset + 8 * stage); }
  static __device__ u32 empty_barrier(int stage) { return full_barrier(Config::stages + stage); }

  static __device__ u32 peer(u32 index) { return Tiles::rank({0, 0, Tiles::own_seat().k}) + index; }

  int stage_ = 0;
  u32 parity_ = 0;
};

// With Config::turns, two consumers take every other job, and one stores its tile while the other multiplies.
// Each waits for its turn, or it could mistake the other's lap of the ring for its own.
class Turns {
 public:
  __device__ explicit Turns(int warp) : second_(warp >= 4), own_(!second_) {
    if (Config::turns && second_) hand_over();
  }

  // Called once for each job.
  __device__ bool takes_job() {
    own_ = !own_;
    return !Config::turns || !own_;
  }

  __device__ void wait() const {
    if constexpr (!Config::turns) return;
    second_ ? ptx::sync_group<kTurn + 1, kThreads>() : ptx::sync_group<kTurn, kThreads>();
  }

  __device__ void hand_over() const {
    if constexpr (!Config::turns) return;
    second_ ? ptx::pass_group<kTurn, kThreads>() : ptx::pass_group<kTurn + 1, kThreads>();
  }

  // Takes the turn that the last job handed over.
  __device__ void close() const {
    if (own_) wait();
  }

 private:
  static constexpr int kThreads = 2 * kWarpgroupThreads;

  bool second_;
  bool own_;  // Whether the next job is this consumer's.
};

// Two consumers that share a tile would finish together, and leave the tensor cores idle while both store.
// With Config::lag the first gets them to itself for its last steps, and stores while the second catches up.
class Lag {
 public:
  // In a job shorter than the ring, the first could get two jobs ahead, which one barrier cannot count.
  __device__ explicit Lag(int steps)
      : active_(Config::lag > 0 && steps >= Config::stages),
        held_step_(active_ && warp_index() >= 4 ? steps - Config::lag : -1) {}

  __device__ void before(int step) const {
    if (active_ && step == held_step_) ptx::sync_group<kTurn, kThreads>();
  }

  __device__ void after_last_step() const {
    if (active_ && held_step_ < 0) ptx::pass_group<kTurn, kThreads>();
  }

 private:
  static constexpr int kThreads = 2 * kWarpgroupThreads;

  bool active_;
  int held_step_;
};

}  // namespace tilehound::hopper
