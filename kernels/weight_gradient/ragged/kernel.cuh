// A grouped product's weight gradient for Hopper: a GEMM in which each group's rows are the K of its own
// matrix. A producer thread fills a ring of stages with TMA, and two consumer warpgroups multiply them. One
// block sums a tile over all its rows, in order, so the bits do not depend on which block that is.
#pragma once

#include "ptx/cluster.cuh"
#include "ptx/wgmma.cuh"
#include "weight_gradient/ragged/load.cuh"
#include "weight_gradient/ragged/store.cuh"

namespace tilehound::ragged {

__device__ __forceinline__ void produce(const WeightGradientParams& params, const WeightGradientMaps& maps) {
  Pipeline pipeline;
  for_each_job([&](const Job& job) {
    if (ptx::elect_one()) Loader(params, job).load(pipeline, maps);
    __syncwarp();
    pipeline.skip(Steps(job.rows).count);
  });
}

// Starts the product of one slice of a stage. Neither operand is K-major.
__device__ __forceinline__ void multiply_slice(Accumulator& sum, int consumer, int stage, int slice,
                                               bool add) {
  const u64 first = ptx::matrix_descriptor<kRowBytes, kStripBytes>(shared_address(0));
  const auto strip = [&](int number) {
    return ptx::moved_descriptor(
        first, stage * (kStageBytes / 16) + number * (kStripBytes / 16) + slice * (kSliceBytes / 16));
  };
  ptx::wgmma<Config::type, false, false>(sum, strip(consumer), strip(kConsumers), add);
}

// What is left of the previous tile is stored while the tensor cores work.
__device__ __forceinline__ void multiply(Accumulator& sum, const Steps& steps, int consumer,
                                         Pipeline& pipeline, DeferredStore& output) {
  int stage = pipeline.take();
  int slice = 0;
#pragma unroll 1
  do {
    ptx::begin_products();
    multiply_slice(sum, consumer, stage, slice, slice > 0);
    ptx::commit_products();
  } while (++slice < steps.first_slices);

#pragma unroll 1
  for (int step = 1; step < steps.count; ++step) {
    const int previous = stage;
    stage = pipeline.take();
    ptx::begin_products();
#pragma unroll
    for (slice = 0; slice < kStepSlices; ++slice) multiply_slice(sum, consumer, stage, slice, true);
    ptx::commit_products();
    // This stage's products stay in flight, so the tensor cores are busy while the next stage is awaited.
    ptx::wait_for_products<1>();
    Pipeline::release(previous);
    output.store_strip();
  }
  output.store_rest();
  ptx::wait_for_products<0>();
#pragma unroll
  for (float& each : sum) ptx::pin(each);
  Pipeline::release(stage);
}

__device__ __forceinline__ void consume(const WeightGradientParams& params, const TensorMap& d, int warp) {
  Pipeline pipeline;
  DeferredStore output(params, d, warp);
  for_each_job([&](const Job& job) {
    Accumulator sum;
    multiply(sum, Steps(job.rows), warp / 4, pipeline, output);
    output.hold(sum, job);
  });
  output.close();
}

extern "C" __device__ const WeightGradientLaunch tilehound_launch = kLaunch;

extern "C" __global__ void tilehound_prepare(const __grid_constant__ WeightGradientParams params) {
  *params.counter = 0;
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    tilehound_kernel(const __grid_constant__ WeightGradientParams params,
                     const __grid_constant__ WeightGradientMaps maps) {
  const int warp = common::warp_index();
  if (warp == 0 && ptx::elect_one()) {
    Pipeline::init_barriers(1, kConsumerWarps);
    JobRing::init_barriers(1, kConsumerWarps + 1);
    ptx::publish_barriers();
  }
  __syncwarp();
  ptx::sync_cluster();

  if (warp < kConsumerWarps) {
    ptx::claim_registers<232>();
    consume(params, maps.d, warp);
  } else {
    ptx::give_up_registers<40>();
    if (warp == kProducerWarp) produce(params, maps);
    if (warp == kSchedulerWarp && own_rank() == 0 && ptx::elect_one()) schedule(params);
  }
  __syncwarp();
  ptx::sync_cluster();  // Until then the other block may write to this one's barriers.
}

}  // namespace tilehound::ragged
