// GEMM for Hopper. Two producer threads keep a ring of shared-memory stages full with TMA; consumer
// warpgroups multiply them with wgmma. Blocks are persistent, so the producers load the next tile while the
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

constexpr int kProducerSetUpThreads = 32 * (1 + kProducerWarps);

// Warp 0 makes the barriers. The others arrive at once, and wait only when they can do no more without them.
__device__ __forceinline__ void begin_set_up(int warp) {
  if (warp == 0) {
    if (ptx::elect_one()) {
      Pipeline::init_barriers();
      if constexpr (kSplits) Inbox::init_barrier();
      ptx::publish_barriers();
    }
    __syncwarp();
    if constexpr (!kMulticasts) ptx::pass_group<kProducerSetUp, kProducerSetUpThreads>();
  }
  if constexpr (kMulticasts) ptx::cluster_arrive();
}

template <Barrier kBarrier, int kThreads>
__device__ __forceinline__ void wait_for_set_up() {
  kMulticasts ? ptx::cluster_wait() : ptx::sync_group<kBarrier, kThreads>();
}

// One lane loads one operand. Its first job's arithmetic overlaps the set-up and the previous kernel.
template <class Operand>
__device__ __forceinline__ void produce(const GemmParams& params, const GemmMaps& maps) {
  if (ptx::elect_one()) Operand::prefetch_maps(maps);
  u32 index = Tiles::first_index();
  Job job = Tiles::job(params.schedule, index);
  Operand operand(params, maps, job);
  operand.prepare();
  wait_for_set_up<kProducerSetUp, kProducerSetUpThreads>();
  if constexpr (kSplits) ptx::cluster_arrive();
  wait_for_operands();

  if (ptx::elect_one()) {
    Pipeline pipeline;
    while (true) {
      int step = job.first_step;
#pragma unroll 1
      do {
        const u32 barrier = pipeline.acquire(operand.bytes());
        operand.load(step, pipeline.stage_address(), barrier);
        pipeline.advance();
      } while (++step < job.first_step + job.steps);
      if (!Tiles::advance(params.schedule, index)) break;
      job = Tiles::job(params.schedule, index);
      operand = Operand(params, maps, job);
    }
    if constexpr (Config::pdl == kNextAfterLoads) ptx::let_next_kernel_start();
    if constexpr (kMulticasts) pipeline.drain();
  }
  __syncwarp();
  if constexpr (kSplits) ptx::cluster_wait();
}

// The producers' warpgroup is whole only to give up its registers, but a cluster's barriers count every warp.
__device__ __forceinline__ void stand_by() {
  if constexpr (kMulticasts) ptx::cluster_wait();
  if constexpr (kSplits) {
    ptx::cluster_arrive();
    ptx::cluster_wait();
  }
}

// One job's sums. What is left of the previous tile is stored while the tensor cores work.
__device__ __forceinline__ void multiply(Accumulator& sum, const Factors& factors, Pipeline& pipeline,
                                         const Turns& turns, StagedStore& output, int steps) {
  int previous_stage = 0;
  int step = 0;
  turns.wait();
#pragma unroll 1
  do {
    pipeline.wait_until_full();
    sum.multiply(factors, pipeline.stage(), step > 0);
    // This stage's products stay in flight, so the tensor cores are busy while the next stage is awaited.
    ptx::wait_for_products<1>();
    if (step > 0) Pipeline::release(previous_stage);
    output.store_one_deferred();
    previous_stage = pipeline.stage();
    pipeline.advance();
  } while (++step < steps);
  turns.hand_over();
  output.store_all_deferred();
  sum.wait();
  Pipeline::release(previous_stage);
}

__device__ __forceinline__ void consume(const GemmParams& params, const GemmMaps& maps, int warp) {
  if constexpr (Config::warm > 0) warm_first_steps(params, maps);
  if (Config::prefetch > 0 && warp == 1 && ptx::elect_one()) prefetch_first_steps(params, maps);
  if (Config::store != kStoreDirect && warp == 2 && ptx::elect_one()) ptx::prefetch_map(&maps.d);
  __syncwarp();
  wait_for_set_up<kConsumersSetUp, 32 * kConsumerWarps>();
  // Arriving at the cluster's barrier says that this block's inbox may be written.
  if constexpr (kSplits && !kPlan.inbox_reuses_stages) ptx::cluster_arrive();

  const int tile_warp = Config::turns ? warp % 4 : warp;
  const Factors factors(tile_warp);
  Pipeline pipeline;
  Turns turns(warp);
  StagedStore output(maps, warp);
  Tiles::for_each_job(params.schedule, [&](Job job) {
    if (!turns.takes_job()) return pipeline.skip(job.steps);
    Destination destination(params, job, kSplits ? 0 : tile_warp);
    Config::store == kStoreDirect ? destination.prepare() : StagedStore::prepare(job);
    wait_for_operands();

    Accumulator sum;
    multiply(sum, factors, pipeline, turns, output, job.steps);
    if constexpr (kSplits) {
      __syncwarp();
      if constexpr (kPlan.inbox_reuses_stages) ptx::cluster_arrive();
      ptx::cluster_wait();
      Inbox::send(sum, warp);
      Inbox::add_and_store(destination, warp);
    } else if (Tiles::kCutsTiles && job.slot >= 0) {
      store_part(sum, params, job, tile_warp);
    } else if constexpr (Config::store == kStoreDirect) {
      store_from_registers(sum, destination);
    } else {
      output.store(sum, destination, job);
    }
  });
  turns.close();
  output.close();
}

extern "C" __device__ const GemmLaunch tilehound_launch = kLaunch;

extern "C" __global__ void __launch_bounds__(kLaunch.threads, Config::blocks)
    tilehound_kernel(const __grid_constant__ GemmParams params, const __grid_constant__ GemmMaps maps) {
  if constexpr (Config::pdl == kNextAtOnce) ptx::let_next_kernel_start();
  const int warp = warp_index();
  begin_set_up(warp);

  if (warp >= kConsumerWarps) {
    if constexpr (kPlan.moves_registers) ptx::give_up_registers<kPlan.producer_registers>();
    if (warp == kConsumerWarps) {
      produce<OperandA>(params, maps);
    } else if (!kPlan.moves_registers || warp == kConsumerWarps + 1) {
      produce<OperandB>(params, maps);
    } else {
      stand_by();
    }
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
