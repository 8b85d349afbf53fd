// GEMM for Hopper. One producer thread keeps a ring of shared-memory stages full with TMA; consumer
// warpgroups multiply them with wgmma. Blocks are persistent, so the producer loads the next tile while the
// consumers store the last. family.json has the knobs, and plan.h what follows from them.
#pragma once

#include "gemm/hopper/pipeline.cuh"
#include "gemm/hopper/prefetch.cuh"
#include "gemm/hopper/reduce.cuh"
#include "gemm/hopper/store.cuh"
#include "ptx/grid.cuh"

namespace tilehound::hopper {

// Nothing before this may read an operand or write D.
__device__ __forceinline__ void wait_for_operands() {
  if constexpr (Config::pdl != kNextAfterExit) ptx::wait_for_previous_kernel();
  if constexpr (Config::pdl == kNextAfterWait) ptx::let_next_kernel_start();
}

__device__ __forceinline__ void produce(const GemmParams& params, const GemmMaps& maps) {
  Pipeline pipeline;
  Scout scout(params, maps);
  bool waited = false;
  Tiles::for_each_job(params.schedule, [&](const Job& job) {
    const OperandA a(params, maps, job);
    const OperandB b(params, maps, job);
#pragma unroll 1
    for (int step = job.first_step; step < job.first_step + job.steps; ++step, pipeline.advance()) {
      const u32 barrier = pipeline.acquire(a.bytes() + b.bytes());
      // As late as can be: all the arithmetic above overlaps the previous kernel.
      if (!waited) wait_for_operands();
      waited = true;
      a.load(step, pipeline.stage_address(), barrier);
      b.load(step, pipeline.stage_address(), barrier);
      if constexpr (Config::rolling) scout.prefetch_step(params, maps);
    }
  });
  if constexpr (Config::pdl == kNextAfterLoads) ptx::let_next_kernel_start();
  if constexpr (kMulticasts) pipeline.drain();
}

// One job's sums. What is left of the previous tile is stored while the tensor cores work.
__device__ __forceinline__ void multiply(Accumulator& sum, Pipeline& pipeline, StagedStore& output, int steps,
                                         int warp) {
  int previous_stage = 0;
  int step = 0;
#pragma unroll 1
  do {
    pipeline.wait_until_full();
    sum.multiply(pipeline.stage_address(), warp, step > 0);
    // This stage's products stay in flight, so the tensor cores are busy while the next stage is awaited.
    ptx::wait_for_products<1>();
    if (step > 0) Pipeline::release(previous_stage);
    output.store_one_deferred();
    previous_stage = pipeline.stage();
    pipeline.advance();
  } while (++step < steps);
  output.store_all_deferred();
  sum.wait();
  Pipeline::release(previous_stage);
}

__device__ __forceinline__ void consume(const GemmParams& params, const GemmMaps& maps, int warp) {
  Pipeline pipeline;
  StagedStore output(maps, warp);
  if (Config::prefetch > 0 && warp == 1 && ptx::elect_one()) prefetch_first_steps(params, maps);
  __syncwarp();
  // Arriving at the cluster's barrier says that this block's inbox may be written.
  if constexpr (kSplits && !kPlan.inbox_reuses_stages) ptx::cluster_arrive();

  Tiles::for_each_job(params.schedule, [&](const Job& job) {
    Destination destination(params, job, kSplits ? 0 : warp);
    if constexpr (Config::store == kStoreDirect) destination.prepare();
    wait_for_operands();

    Accumulator sum;
    multiply(sum, pipeline, output, job.steps, warp);
    if constexpr (kSplits) {
      __syncwarp();
      if constexpr (kPlan.inbox_reuses_stages) ptx::cluster_arrive();
      ptx::cluster_wait();
      Inbox::send(sum, warp);
      Inbox::add_and_store(destination, warp);
    } else if (Tiles::kCutsTiles && job.slot >= 0) {
      store_part(sum, params, job, warp);
    } else if constexpr (Config::store == kStoreDirect) {
      store_from_registers(sum, destination);
    } else {
      output.store(sum, destination, job);
    }
  });
  output.close();
}

__device__ __forceinline__ void set_up(const GemmParams& params, const GemmMaps& maps, int warp) {
  if (warp == kConsumerWarps && ptx::elect_one()) {
    OperandA::prefetch_maps(params, maps);
    OperandB::prefetch_maps(params, maps);
    if constexpr (Config::store != kStoreDirect) ptx::prefetch_map(&maps.d);
  }
  if (warp == 0 && ptx::elect_one()) {
    Pipeline::init_barriers();
    if constexpr (kSplits) Inbox::init_barrier();
    ptx::publish_barriers();
  }
  __syncthreads();
  if constexpr (kMulticasts) {
    ptx::cluster_arrive();
    ptx::cluster_wait();
  }
}

extern "C" __device__ const GemmLaunch tilehound_launch = kLaunch;

extern "C" __global__ void __launch_bounds__(kLaunch.threads, Config::blocks)
    tilehound_kernel(const __grid_constant__ GemmParams params, const __grid_constant__ GemmMaps maps) {
  if constexpr (Config::pdl == kNextAtOnce) ptx::let_next_kernel_start();
  const int warp = warp_index();
  set_up(params, maps, warp);

  if (warp >= kConsumerWarps) {
    if constexpr (kPlan.moves_registers) ptx::give_up_registers<kPlan.producer_registers>();
    if constexpr (kSplits) ptx::cluster_arrive();
    if (warp == kConsumerWarps && ptx::elect_one()) produce(params, maps);
    __syncwarp();
    if constexpr (kSplits) ptx::cluster_wait();
  } else {
    if constexpr (kPlan.moves_registers) ptx::claim_registers<kPlan.register_limit>();
    consume(params, maps, warp);
  }
}

// Each block finishes one quad of every consumer thread of a tile that was cut.
extern "C" __global__ void tilehound_finish(const __grid_constant__ GemmParams params) {
  if constexpr (Tiles::kCutsTiles) {
    if constexpr (Config::pdl != kNextAfterExit) {
      ptx::let_next_kernel_start();
      ptx::wait_for_previous_kernel();
    }
    add_parts_and_store(params, blockIdx.x / kQuads, blockIdx.x % kQuads, threadIdx.x / 32);
  }
}

}  // namespace tilehound::hopper
