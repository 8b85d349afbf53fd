// A mixture of experts for Hopper, as a chain of dependent launches. Its two products are one persistent
// kernel each, with the weights as wgmma's rows, so that a tile may have any few tokens. One warp takes jobs
// and loads their weights, others gather their tokens, and one or two warpgroups multiply. A result depends
// only on its own token and on fixed orders of summation, so neither the sort nor the schedule has to repeat.
// family.json has the knobs, and plan.h what follows from them.
#pragma once

#include "moe/combine.cuh"
#include "moe/gather/store.cuh"
#include "moe/gather/tokens.cuh"
#include "moe/gather/weights.cuh"
#include "moe/sort.cuh"

namespace tilehound::gather {

template <class P>
__device__ __forceinline__ void consume(const MoeParams& params, int warp) {
  typename P::Ring ring;
  JobQueue<P> queue;
  Store<P> output(params, warp);
  for (Job job; queue.pop(job);) {
    const auto terms = output.fetch_terms(job);
    Accumulator<P> accumulator(warp);
    accumulator.multiply(ring, P::of(params), job.tokens, [&] { output.send_one_deferred(); });
    output.store(accumulator, terms, job);
  }
  output.send_all_deferred();
}

template <class P>
__device__ __forceinline__ void run_product(const MoeParams& params, const MoeMaps& maps) {
  constexpr Plan kPlan = P::kPlan;
  if (!kSorted && threadIdx.x == 0) ptx::prefetch_line(params.ids);
  const int warp = common::warp_index();
  const int producer = warp - P::kConsumerWarps;
  if (producer == 0 && ptx::elect_one()) {
    if constexpr (!kKind.is_packed()) ptx::prefetch_map(&maps.weights);
    if constexpr (kPlan.input_by_tma) ptx::prefetch_map(&maps.input);
    // A thread that starts TMA arrives, and so does each lane of a warp that copies.
    constexpr int kCopyingWarps = kKind.fp8()          ? 1 + kPlan.token_warps
                                  : kPlan.input_by_tma ? 0
                                                       : kPlan.token_warps;
    P::Ring::init_barriers(1 + kPlan.input_by_tma + 32 * kCopyingWarps, P::kConsumerWarps);
    P::Queue::init_barriers(1, P::kConsumerWarps + kPlan.token_warps);
    ptx::publish_barriers();
    if constexpr (kSorted && !P::kSecond && !kPlan.launch.prepared && !kKind.is_packed())
      WeightLoader<P>(params.up, maps.weights).prefetch_likely_job();
  }
  if constexpr (kFewPairs) {
    __syncthreads();
    wait_for_routing<P>();
  } else {
    count_pairs<P>(params);
  }

  if (producer >= 0) {
    if constexpr (kPlan.moves_registers) ptx::give_up_registers<kProducerRegisters>();
    if (producer == 0) {
      produce_weights<P>(params, maps);
    } else if (producer <= kPlan.token_warps) {
      produce_tokens<P>(params, maps, producer - 1);
    }
  } else {
    if constexpr (kPlan.moves_registers) ptx::claim_registers<kConsumerRegisters>();
    if constexpr (kFewPairs && !P::kSecond) moe::mark_unwritten(params, 32 * P::kConsumerWarps);
    consume<P>(params, warp);
  }
}

using Up = Product<false>;
using Down = Product<true>;

extern "C" __device__ const MoeLaunch tilehound_launch = launch_of(Config{}, kKind);

extern "C" __global__ void __launch_bounds__(Up::kPlan.launch.threads, Config::blocks)
    tilehound_kernel(const __grid_constant__ MoeParams params, const __grid_constant__ MoeMaps maps) {
  run_product<Up>(params, maps);
}

extern "C" __global__ void __launch_bounds__(Down::kPlan.launch.threads, Config::blocks)
    tilehound_down(const __grid_constant__ MoeParams params, const __grid_constant__ MoeMaps maps) {
  run_product<Down>(params, maps);
}

extern "C" __global__ void __launch_bounds__(kMoeSortThreads)
    tilehound_sort(const __grid_constant__ MoeParams params) {
  if constexpr (kSorted) moe::sort_pairs<!Config::spread>(params);
}

extern "C" __global__ void __launch_bounds__(kMoeRowThreads)
    tilehound_prepare(const __grid_constant__ MoeParams params, int second) {
  if constexpr (Up::kPlan.launch.prepared)
    moe::prepare_input<kType, kKind.fp8(), Config::spread>(params, second);
}

extern "C" __global__ void __launch_bounds__(kMoeRowThreads)
    tilehound_combine(const __grid_constant__ MoeParams params) {
  moe::combine<kType, kFewPairs>(params);
}

}  // namespace tilehound::gather
