// How the roles of a block wait for one another.
#pragma once

#include "common/ping_pong.cuh"
#include "common/stage_ring.cuh"
#include "gemm/hopper/block.cuh"

namespace tilehound::hopper {

// A stage's peers are all blocks that work on the same steps. Those in this block's row and column would not
// do: a block that lies outside D waits for no load, and could release a stage twice before a slower one
// releases it once.
using Pipeline =
    common::StageRing<Config::stages, kPlan.stage_bytes, kPlan.barrier_offset, Tiles::kClusterTiles>;

// An operand that is still to be transposed counts its bytes on this ring's barriers instead.
using Landing = common::StageRing<Config::stages, kPlan.stage_bytes, kPlan.landing_offset, 1>;

__device__ __forceinline__ void release_stage(int stage) {
  Pipeline::release(stage, Tiles::rank({0, 0, Tiles::own_seat().k}));
}

// With Config::turns, two consumers take every other job, and one stores its tile while the other multiplies.
// Each waits for its turn, or it could mistake the other's lap of the ring for its own.
using PingPong = common::PingPong<Config::turns ? 2 : 1, kTurn>;

// Two consumers that share a tile would finish together, and leave the tensor cores idle while both store.
// With Config::lag the first gets them to itself for its last steps, and stores while the second catches up.
class Stagger {
 public:
  // In a job shorter than the ring, the first could get two jobs ahead, which one barrier cannot count.
  __device__ explicit Stagger(int steps)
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
