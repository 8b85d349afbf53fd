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

// With few tokens, DRAM would idle until the first copy starts. So the consumers ask L2 for the first of the
// weights.
__device__ __forceinline__ void prefetch_weights(const GemmParams& params) {
  constexpr int kLineBytes = 128;
  constexpr int kLines = (16 << 10) / kLineBytes / kPlan.slots;  // Of each strip.
  const Job job = Tiles::job(params.schedule, Tiles::first_index());
  const Strips strips(params, job);
  const int bytes = (Layout(kFormat).tiles(params.k) - job.first_step * kPlan.stage_tiles) * kLayout.bytes;
  const int own = threadIdx.x - 32 * kProducerWarps;
  if (own / kLines < strips.slots() && own % kLines * kLineBytes < bytes)
    ptx::prefetch_line(strips.address(own / kLines, job.first_step) + own % kLines * kLineBytes);
}

// Warp 0 makes the barriers. The producers need not wait for the consumers to start.
__device__ __forceinline__ void set_up(int warp) {
  constexpr int kConsumersAndMaker = 32 * (kPlan.consumer_warps + 1);
  if (warp == 0) {
    if (ptx::elect_one()) {
      Ring::init_barriers(kProducerWarps, kPlan.consumer_warps);
      if constexpr (kSplits) Reduction::init_barrier();
      ptx::publish_barriers();
    }
    __syncwarp();
    ptx::pass_group<kConsumersSetUp, kConsumersAndMaker>();
  }
  warp < kProducerWarps ? ptx::sync_group<kProducersSetUp, 32 * kProducerWarps>()
                        : ptx::sync_group<kConsumersSetUp, kConsumersAndMaker>();
  if constexpr (kSplits) ptx::cluster_arrive();
}

__device__ __forceinline__ void produce(const GemmParams& params, const GemmMaps& maps, int producer) {
  if (ptx::elect_one()) {
    Ring ring;
    Jobs().for_each(params, [&](const Job& job) {
      const Loader loader(params, maps, job, producer);
      if constexpr (!Config::kind.grouped) wait_for_operands();
      int step = job.first_step;
#pragma unroll 1
      do {
        loader.fill(ring, step);
        ring.advance();
      } while (++step < job.first_step + job.steps);
    });
  }
  __syncwarp();
  if constexpr (kSplits) ptx::cluster_wait();
}

template <class Store>
__device__ __forceinline__ void consume(const GemmParams& params, int warp) {
  const Reader reader{Share(warp)};
  Ring ring;
  Jobs().for_each(params, [&](const Job& job) {
    const Strips strips(params, job);
    const Destination tile(params, job);
    if constexpr (!Config::kind.grouped) wait_for_operands();
    Store store(tile, strips, warp);
    Sums sums;
    multiply(sums, {ring, strips, reader, job});
    store.finish(sums, tile, strips);
  });
}

extern "C" __device__ const GemmLaunch tilehound_launch = kLaunch;

extern "C" __global__ void __launch_bounds__(kLaunch.threads, Config::blocks)
    tilehound_kernel(const __grid_constant__ GemmParams params, const __grid_constant__ GemmMaps maps) {
  const int warp = common::warp_index();
  if (warp == 1 && ptx::elect_one())
    ptx::prefetch_map(params.m < Config::tile_m && !Config::kind.grouped ? &maps.a_edge : &maps.a);
  if (Config::evict && Config::blocks == 1 && !Config::kind.grouped && warp >= kProducerWarps)
    prefetch_weights(params);
  set_up(warp);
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
