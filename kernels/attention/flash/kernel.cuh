// Fused attention for Hopper. Two producer threads bring Q, K and V with TMA. Each consumer warpgroup owns 64
// rows of the tile, and at each step starts two products: this step's scores, and the previous step's
// weighted values. It computes the softmax while those, and the other warpgroups', run. Blocks are
// persistent, and the rhythm goes on from one job into the next. family.json has the knobs, and plan.h what
// follows from them.
#pragma once

#include "attention/flash/load.cuh"
#include "attention/flash/mask.cuh"
#include "attention/flash/products.cuh"
#include "attention/flash/store.cuh"

namespace tilehound::flash {

class Consumer {
 public:
  __device__ Consumer(const AttentionParams& params, const AttentionMaps& maps, u32 warp)
      : params_(params),
        maps_(maps),
        warp_(warp),
        turn_(group()),
        softmax_(params.base2_scale),
        queries_(warp) {
    clear(scores_);
    clear(sums_);
  }

  __device__ __forceinline__ void run() {
    if (take_job()) {
      first_step_of_block();
      while (true) {
#pragma unroll 1
        while (key_ != last_key_) next_step();
        ++number_;
        if (!take_job()) break;
        first_step_of_job();
      }
    }
    finish_block();
  }

 private:
  __device__ u32 group() const { return warp_ / kGroupWarps; }

  __device__ __forceinline__ bool take_job() {
    const Job& job = Announcements::take(number_, group());
    const int steps = uniform(job.steps);
    if (steps == 0) return false;
    queries_.fetch();
    key_ = uniform(job.first_key);
    last_key_ = key_ + (steps - 1) * Config::tile_keys;
    mask_.start(params_, job, warp_);
    return true;
  }

  __device__ __forceinline__ void first_step_of_block() {
    const u32 keys = ring_.take();
    turn_.await();
    queries_.multiply(scores_, keys);
    turn_.pass();
    await_scores<0>(keys, true);
    softmax_.prepare_first(scores_);
    softmax_.finish_first(scores_, weights_);
  }

  __device__ __forceinline__ void next_step() {
    key_ += Config::tile_keys;
    const u32 values = multiply(false);
    softmax_.prepare_next(scores_);
    if constexpr (Config::overlap) await_sums(values);
    softmax_.finish_next(scores_, weights_, sums_);
    has_sums_ = true;
  }

  // The values are the previous job's last, so its sums are complete.
  __device__ __forceinline__ void first_step_of_job() {
    const u32 values = multiply(true);
    const Totals totals = softmax_.totals();
    softmax_.prepare_first(scores_);
    if constexpr (Config::overlap) hold_instruction_order();
    if constexpr (Config::overlap) await_sums(values);
    softmax_.finish_first(scores_, weights_);
    store(sums_, totals, params_, maps_, Announcements::job(number_ - 1), warp_);
    has_sums_ = false;
  }

  __device__ __forceinline__ void finish_block() {
    turn_.await();
    if (number_ == 0) return turn_.pass_finally();
    const u32 values = ring_.take();
    weights_.multiply(sums_, values, has_sums_);
    turn_.pass_finally();
    await_sums(values);
    store(sums_, softmax_.totals(), params_, maps_, Announcements::job(number_ - 1), warp_);
    // TMA reads shared memory, so the block must outlive its stores' reads.
    if constexpr (Config::store == kStoreStaged) ptx::wait_for_store_reads();
  }

  // Starts both products, waits for the scores, and returns the stage of the values.
  __device__ __forceinline__ u32 multiply(bool first) {
    const u32 keys = ring_.take();
    turn_.await();
    if constexpr (Config::overlap) queries_.multiply(scores_, keys);
    const u32 values = ring_.take();
    weights_.multiply(sums_, values, has_sums_);
    if constexpr (!Config::overlap) {
      await_sums(values);
      queries_.multiply(scores_, keys);
    }
    turn_.pass();
    await_scores<Config::overlap ? 1 : 0>(keys, first);
    return values;
  }

  template <int kLaterProducts>
  __device__ __forceinline__ void await_scores(u32 keys, bool first) {
    ptx::wait_for_products<kLaterProducts>();
    pin_all(scores_);
    Ring::release(keys);
    if (Config::q_registers ? first : key_ == last_key_) Announcements::release_queries(group());
    mask_.apply(scores_, key_, params_, Announcements::job(number_), warp_);
  }

  __device__ __forceinline__ void await_sums(u32 values) {
    ptx::wait_for_products<0>();
    pin_all(sums_);
    Ring::release(values);
  }

  const AttentionParams& params_;
  const AttentionMaps& maps_;
  u32 warp_;
  Ring ring_;
  Turn turn_;

  u32 number_ = 0;  // Of the job.
  int key_ = 0;     // The first of the step.
  int last_key_ = 0;
  bool has_sums_ = false;
  Mask mask_;
  Softmax softmax_;

  Queries queries_;
  Scores scores_;
  Weights weights_;
  Sums sums_;
};

__device__ __forceinline__ void set_up(const AttentionMaps& maps, u32 warp) {
  if (warp == kConsumerWarps && ptx::elect_one()) {
    ptx::prefetch_map(&maps.q);
    ptx::prefetch_map(&maps.k);
    ptx::prefetch_map(&maps.v);
    if constexpr (Config::store == kStoreStaged) ptx::prefetch_map(&maps.o);
  }
  if (warp == 0 && ptx::elect_one()) init_barriers();
  __syncthreads();
  if constexpr (Config::cluster > 1) {
    ptx::cluster_arrive();
    ptx::cluster_wait();
  }
}

extern "C" __device__ const AttentionLaunch tilehound_launch = kLaunch;

extern "C" __global__ void __launch_bounds__(kLaunch.threads, 1)
    tilehound_kernel(const __grid_constant__ AttentionParams params,
                     const __grid_constant__ AttentionMaps maps) {
  const u32 warp = uniform(threadIdx.x / 32);
  set_up(maps, warp);

  if (warp >= kConsumerWarps) {
    if constexpr (Config::consumers > 1) ptx::give_up_registers<kPlan.producer_registers>();
    // The consumers need not wait as well: they write only what they made of the producers' loads.
    if constexpr (Config::pdl) ptx::wait_for_previous_kernel();
    if (warp == kConsumerWarps) {
      if (ptx::elect_one()) load_keys_and_values(params, maps);
    } else if (warp == kConsumerWarps + 1) {
      if (ptx::elect_one()) load_queries(params, maps);
    }
  } else {
    if constexpr (Config::consumers > 1) ptx::claim_registers<kPlan.consumer_registers>();
    Consumer(params, maps, warp).run();
  }
}

extern "C" __global__ void tilehound_finish(const __grid_constant__ AttentionParams params) {
  if constexpr (Config::parts > 1) {
    if constexpr (Config::pdl) ptx::let_next_kernel_start();
    join_parts(params, blockIdx.x, blockIdx.y, 2 * threadIdx.x);
  }
}

}  // namespace tilehound::flash
