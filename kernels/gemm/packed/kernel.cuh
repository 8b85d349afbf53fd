// GEMM with a packed weight, for Hopper. Producer threads keep a ring of shared-memory stages full with bulk
// copies. Consumer warps expand the weight's tiles into registers, and multiply them by the tokens.
// family.json has the knobs, plan.h what follows from them, and packed/format.h the layouts.
#pragma once

#include "gemm/packed/load.cuh"
#include "gemm/packed/multiply.cuh"
#include "gemm/packed/store.cuh"
#include "ptx/grid.cuh"

namespace tilehound::packed {

constexpr bool kSplits = Config::split_k > 1;

// Nothing before this may read an operand or write D.
__device__ __forceinline__ void wait_for_operands() {
  if constexpr (Config::pdl) {
    ptx::wait_for_previous_kernel();
    ptx::let_next_kernel_start();
  }
}

// The first loads must wait for the barriers and the previous kernel. A prefetch into L2 waits for neither.
__device__ __forceinline__ void prefetch(const GemmParams& params, const GemmMaps& maps, int producer) {
  const Job job = Tiles::job(params.schedule, Tiles::first_index());
  const Loader loader(params, maps, job, producer);
  loader.prefetch_map();
#pragma unroll 1
  for (int step = 0; step < min(job.steps, Config::prefetch); ++step) loader.prefetch(job.first_step + step);
}

__device__ __forceinline__ void produce(const GemmParams& params, const GemmMaps& maps, int producer) {
  if (ptx::elect_one()) {
    Ring ring;
    Jobs().for_each(params, [&](const Job& job) {
      const Loader loader(params, maps, job, producer);
      if constexpr (!Config::kind.grouped) wait_for_operands();
#pragma unroll 1
      for (int step = job.first_step; step < job.first_step + job.steps; ++step, ring.advance())
        loader.fill(ring, step);
    });
  }
  __syncwarp();
  if constexpr (kSplits) ptx::cluster_wait();
}

template <class Store>
__device__ __forceinline__ void consume(const GemmParams& params, int warp) {
  Ring ring;
  Jobs().for_each(params, [&](const Job& job) {
    const Strips strips(params, job);
    const Destination tile(params, job);
    if constexpr (!Config::kind.grouped) wait_for_operands();
    Store store(tile, strips, warp);
    Sums sums;
    multiply<bool{Config::wgmma}>(sums, ring, strips, job, Share(warp));
    store.finish(sums, tile, strips);
  });
}

extern "C" __device__ const GemmLaunch tilehound_launch = kLaunch;

extern "C" __global__ void __launch_bounds__(kLaunch.threads, Config::blocks)
    tilehound_kernel(const __grid_constant__ GemmParams params, const __grid_constant__ GemmMaps maps) {
  const int warp = common::warp_index();
  if (warp < kProducerWarps) {
    if (!Config::kind.grouped && ptx::elect_one()) prefetch(params, maps, warp);
  } else if (warp == kProducerWarps && ptx::elect_one()) {
    Ring::init_barriers(kProducerWarps, kPlan.consumer_warps);
    if constexpr (kSplits) Reduction::init_barrier();
    ptx::publish_barriers();
  }
  __syncthreads();
  if constexpr (kSplits) ptx::cluster_arrive();
  if constexpr (Config::kind.grouped) {  // Its jobs depend on an operand.
    wait_for_operands();
    GroupWalk<kLaunch>::prefetch(params);
  }

  if (warp < kProducerWarps) {
    if constexpr (kPlan.moves_registers) ptx::give_up_registers<kPlan.producer_registers>();
    produce(params, maps, warp);
  } else {
    if constexpr (kPlan.moves_registers) ptx::claim_registers<kPlan.register_limit>();
    kPlan.parts > 1 ? consume<Reduction>(params, warp - kProducerWarps)
                    : consume<DirectStore>(params, warp - kProducerWarps);
  }
}

}  // namespace tilehound::packed
