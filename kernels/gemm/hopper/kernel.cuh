// GEMM for Hopper. Two producer threads keep a ring of shared-memory stages full with TMA; consumer
// warpgroups multiply them with wgmma. Blocks are persistent, so the producers load the next tile while the
// consumers store the last. family.json has the knobs, and plan.h what follows from them.
#pragma once

#include "gemm/hopper/f32.cuh"
#include "gemm/hopper/fp8.cuh"
#include "gemm/hopper/pipeline.cuh"
#include "gemm/hopper/prefetch.cuh"
#include "gemm/hopper/quantise.cuh"
#include "gemm/hopper/reduce.cuh"
#include "gemm/hopper/store.cuh"
#include "gemm/hopper/tf32.cuh"
#include "ptx/grid.cuh"

namespace tilehound::hopper {

// Nothing before this may read an operand or write D.
__device__ __forceinline__ void wait_for_operands() {
  if constexpr (kLaunch.dependent_launch) ptx::wait_for_previous_kernel();
  if constexpr (Config::pdl == kNextAfterWait) ptx::let_next_kernel_start();
}

// A grouped product's jobs depend on an operand.
__device__ __forceinline__ void wait_for_groups(const GemmParams& params) {
  if constexpr (Config::kind.grouped) {
    wait_for_operands();
    GroupWalk<kLaunch>::prefetch(params);
  }
}

constexpr int kProducerSetUpThreads = 32 * (1 + kPlan.producer_warps);

// Warp 0 makes the barriers. The others arrive at once, and wait only when they can do no more without them.
__device__ __forceinline__ void begin_set_up(int warp) {
  if (warp == 0) {
    if (ptx::elect_one()) {
      Pipeline::init_barriers(kPlan.producer_arrivals, kTileWarps);
      if constexpr (kPlan.transposes) Landing::init_barriers(1, 1);
      if constexpr (kSplits) ClusterReduction::init_barrier();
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

enum Producer { kOfA, kOfB, kOfScales };

// One lane loads one operand, and B's also loads C. Its first job's arithmetic overlaps the set-up and the
// previous kernel.
template <Producer kRole, class Operand>
__device__ __forceinline__ void produce(const GemmParams& params, const Maps& maps) {
  constexpr bool kWholeWarp = kRole == kOfScales || (kRole == kOfA && kPlan.quantises);
  if (ptx::elect_one()) Operand::prefetch_maps(maps);
  wait_for_groups(params);
  Jobs jobs;
  Job job{};
  const bool has_jobs = jobs.find(params, job);
  Operand operand(params, maps, job);
  operand.prepare();
  wait_for_set_up<kProducerSetUp, kProducerSetUpThreads>();
  if constexpr (kSplits) ptx::cluster_arrive();
  wait_for_operands();

  if (has_jobs && (kWholeWarp || ptx::elect_one())) {
    Pipeline pipeline;
    while (true) {
      int step = job.first_step;
#pragma unroll 1
      do {
        operand.fill(pipeline, step);
        if constexpr (kRole == kOfB) Residual::prefetch(maps, job, step);
        pipeline.advance();
      } while (++step < job.first_step + job.steps);
      kRole == kOfB ? Residual::load(pipeline, maps, params, job) : Residual::pass(pipeline, job);
      if (!jobs.find_next(params, job)) break;
      operand = Operand(params, maps, job);
    }
    if constexpr (Config::pdl == kNextAfterLoads) ptx::let_next_kernel_start();
    if constexpr (kMulticasts) pipeline.drain();
    if constexpr (kWholeWarp) ptx::wait_for_all_copies();
  }
  __syncwarp();
  if constexpr (kSplits) ptx::cluster_wait();
}

__device__ __forceinline__ void transpose(const GemmParams& params, int transposer) {
  wait_for_set_up<kProducerSetUp, kProducerSetUpThreads>();
  if constexpr (kSplits) ptx::cluster_arrive();
  transpose_stages(params, transposer);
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

// One work tile's product, in the first kColumns of wgmma's. What is left of the previous tile is stored
// while the tensor cores work.
template <int kColumns>
__device__ __forceinline__ void multiply(Accumulator& sum, const Descriptors& descriptors, Pipeline& pipeline,
                                         const PingPong& turn, StagedStore& output, int steps, int c_steps) {
  int previous_stage = 0;
  int step = 0;
  const Stagger stagger(steps);
  turn.wait();
#pragma unroll 1
  do {
    stagger.before(step);
    pipeline.wait_until_full();
    if constexpr (kPlan.rows_in_registers) {
      multiply_from_registers(sum.acc, descriptors, pipeline.stage(), step > 0);
    } else {
      sum.multiply<kColumns>(descriptors, pipeline.stage(), step > 0);
    }
    // This stage's products stay in flight, so the tensor cores are busy while the next stage is awaited.
    ptx::wait_for_products<1>();
    if (step > 0) release_stage(previous_stage);
    output.store_one_deferred();
    previous_stage = pipeline.stage();
    pipeline.advance();
  } while (++step < steps);
  stagger.after_last_step();
  Residual::await(pipeline, c_steps);
  turn.pass();
  output.store_all_deferred();
  sum.wait();
  release_stage(previous_stage);
}

// The same for FP8 whose sums are promoted.
template <class Output>
__device__ __forceinline__ void multiply_in_slabs(Accumulator& sum, const Descriptors& descriptors,
                                                  Pipeline& pipeline, const PingPong& turn, Output& output,
                                                  int steps, int c_steps, int tile_warp) {
  if constexpr (!kBuffers) sum = {};
  turn.wait();
  Promotion promotion(sum, descriptors, pipeline, steps, tile_warp);
  if constexpr (kBuffers) promotion.step<kBuffers>(output);
  __builtin_assume(kBuffers || steps > 0);
#pragma unroll 1
  while (promotion.has_steps()) promotion.step<false>(output);
  Residual::await(pipeline, c_steps);
  turn.pass();
  output.store_all_deferred();
}

// The same for exact f32, in the first kColumns of wgmma's.
template <int kColumns>
__device__ __forceinline__ void multiply_exactly(Accumulator& sum, Pipeline& pipeline, int steps) {
  ExactSums<kColumns> quarters;
#pragma unroll 1
  do {
    const int stage = pipeline.take();
    quarters.add_stage(stage);
    release_stage(stage);
  } while (--steps > 0);
  quarters.finish(sum);
}

// Calls work<kColumns>() with as few of wgmma's columns as hold a trimmed job's rows.
template <int kColumns = kPlan.columns, class Work>
__device__ __forceinline__ void with_columns_for(const Job& job, Work work) {
  if constexpr (Config::trim > 0 && kColumns > Config::trim) {
    constexpr int kFewer = kColumns - Config::trim;
    if (job.group_end - job.m <= kFewer) return with_columns_for<kFewer>(job, work);
  }
  work.template operator()<kColumns>();
}

template <class Output>
__device__ __forceinline__ void consume(const GemmParams& params, const GemmMaps& maps, int warp) {
  if constexpr (Config::warm > 0) warm_first_steps(params, maps);
  if (Config::prefetch > 0 && warp == 1 && ptx::elect_one()) prefetch_first_steps(params, maps);
  if (Config::store != kStoreDirect && warp == 2 && ptx::elect_one()) ptx::prefetch_map(&maps.d);
  __syncwarp();
  wait_for_set_up<kConsumersSetUp, 32 * kConsumerWarps>();
  // Arriving at the cluster's barrier says that this block's reduction buffer may be written.
  if constexpr (kSplits && !kPlan.reduction_reuses_stages) ptx::cluster_arrive();

  const int tile_warp = Config::turns ? warp % 4 : warp;
  const Descriptors descriptors(tile_warp);
  Pipeline pipeline;
  const PingPong turn(warp / 4);
  bool owns_next_job = warp < 4;
  Output output(params, maps, warp);
  wait_for_groups(params);
  Jobs().for_each(params, [&](Job job) {
    owns_next_job = !owns_next_job;
    if (Config::turns && owns_next_job) return pipeline.skip(job.steps + Residual::steps(job));
    Destination destination(params, job, kSplits ? 0 : tile_warp);
    if (!kBuffers) Config::store == kStoreDirect ? destination.prepare() : Output::prepare(job);
    wait_for_operands();
    const TileTerms terms(destination);
    const ClusterReduction reduction(destination, warp);

    Accumulator fresh;
    Accumulator& sum = output.accumulator(fresh);
    if constexpr (kPlan.partial_sums > 0) {
      multiply_in_slabs(sum, descriptors, pipeline, turn, output, job.steps, Residual::steps(job), tile_warp);
    } else if constexpr (Config::kind.in == Dtype::kF32) {
      // With one or two tokens, most of even the lowest tile is empty.
      if (kPlan.columns == 8 && (Config::swap ? params.m : params.n) <= 2) {
        multiply_exactly<2>(sum, pipeline, job.steps);
      } else {
        multiply_exactly<kPlan.columns>(sum, pipeline, job.steps);
      }
    } else {
      with_columns_for(job, [&]<int kColumns>() {
        multiply<kColumns>(sum, descriptors, pipeline, turn, output, job.steps, Residual::steps(job));
      });
    }
    if constexpr (kSplits) {
      __syncwarp();
      if constexpr (kPlan.reduction_reuses_stages) ptx::cluster_arrive();
      ptx::cluster_wait();
      ClusterReduction::send(sum, warp);
      reduction.add_and_store(destination, warp);
    } else if (Tiles::kCutsTiles && job.slot >= 0) {
      store_part(sum, params, job, tile_warp);
    } else if constexpr (Config::store == kStoreDirect) {
      store_from_registers(sum, destination, terms);
    } else if constexpr (kBuffers) {
      output.hold(terms, job);
    } else {
      destination.with_known_order([&](const Destination& known) __attribute__((always_inline)) {
        output.store(sum, known, terms, job, pipeline);
      });
    }
  });
  if (owns_next_job) turn.wait();  // Takes the turn that the last job passed on.
  output.close();
}

extern "C" __device__ const GemmLaunch tilehound_launch = kLaunch;

extern "C" __global__ void __launch_bounds__(kLaunch.threads, Config::blocks)
    tilehound_kernel(const __grid_constant__ GemmParams params, const __grid_constant__ Maps maps) {
  if constexpr (Config::pdl == kNextAtOnce) ptx::let_next_kernel_start();
  const int warp = warp_index();
  begin_set_up(warp);

  if (warp >= kConsumerWarps) {
    if constexpr (kPlan.moves_registers) ptx::give_up_registers<kPlan.producer_registers>();
    const int role = warp - kConsumerWarps;
    if (role == kOfA || (kPlan.quantises && role > kOfScales)) {
      kPlan.quantises ? produce<kOfA, Quantiser>(params, maps) : produce<kOfA, OperandA>(params, maps);
    } else if (role == kOfB || kLaunch.threads == 32 * (kConsumerWarps + kProducerWarps)) {
      produce<kOfB, OperandB>(params, maps);
    } else if (kPlan.transposes) {
      transpose(params, role - kProducerWarps);
    } else if (kBlockScales && role == kOfScales) {
      produce<kOfScales, ScaleLoader>(params, maps);
    } else {
      stand_by();
    }
  } else {
    if constexpr (kPlan.moves_registers) ptx::claim_registers<kPlan.register_limit>();
    consume<OutputFor<kBuffers>::Type>(params, maps, warp);
  }
}

extern "C" __global__ void __launch_bounds__(kPrepassThreads)
    tilehound_prepass(const __grid_constant__ GemmParams from, const __grid_constant__ GemmParams to) {
  if constexpr (kPlan.has_prepass) {
    if constexpr (kLaunch.dependent_launch) {
      ptx::wait_for_previous_kernel();
      ptx::let_next_kernel_start();
    }
    quantise_piece(from, to, blockIdx.x * (kPrepassThreads / 32) + threadIdx.x / 32);
  }
}

// Each block finishes one fragment of every consumer thread of a tile that was cut.
extern "C" __global__ void tilehound_finish(const __grid_constant__ GemmParams params) {
  if constexpr (Tiles::kCutsTiles) {
    if constexpr (Config::pdl != kNextAfterExit) {
      ptx::let_next_kernel_start();
      ptx::wait_for_previous_kernel();
    }
    add_parts_and_store(params, blockIdx.x / kFragments, blockIdx.x % kFragments, threadIdx.x / 32);
  }
}

}  // namespace tilehound::hopper
