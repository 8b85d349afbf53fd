// Brings operands from DRAM into L2 ahead of their loads. Many blocks load the same bytes, so their stages
// hold too few distinct ones to cover DRAM's latency.
#pragma once

#include "gemm/hopper/operand.cuh"

namespace tilehound::hopper {

// The first loads must wait for barriers and tensor maps. These prefetches go at once.
__device__ __forceinline__ void warm_first_steps(const GemmParams& params, const GemmMaps& maps) {
  const Job job = Tiles::job(params.schedule, Tiles::first_index());
  OperandB(params, maps, job).warm(params, job);
  if (Config::kind.scaling != Scaling::kDynamic) OperandA(params, maps, job).warm(params, job);
}

// The first job's first steps. The previous kernel may still be running.
__device__ __forceinline__ void prefetch_first_steps(const GemmParams& params, const GemmMaps& maps) {
  const Job job = Tiles::job(params.schedule, Tiles::first_index());
  const OperandA a(params, maps, job);
  const OperandB b(params, maps, job);
  // With no kernel to wait for, the loads of the first lap are as early as a prefetch.
  constexpr int kFirst = kLaunch.dependent_launch ? 0 : Config::stages;
#pragma unroll 1
  for (int step = kFirst; step < min(job.steps, Config::prefetch); ++step) {
    if (Config::kind.scaling != Scaling::kDynamic) a.prefetch(job.first_step + step);
    b.prefetch(job.first_step + step);
  }
}

}  // namespace tilehound::hopper
