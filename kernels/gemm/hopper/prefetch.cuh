// Brings operands from DRAM into L2 ahead of their loads. Many blocks load the same bytes, so their stages
// hold too few distinct ones to cover DRAM's latency.
#pragma once

#include "gemm/hopper/operand.cuh"

namespace tilehound::hopper {

// The first job's first steps. The previous kernel may still be running.
__device__ __forceinline__ void prefetch_first_steps(const GemmParams& params, const GemmMaps& maps) {
  const Job job = Tiles::job(params.schedule, Tiles::first_index());
  const OperandA a(params, maps, job);
  const OperandB b(params, maps, job);
  // With no kernel to wait for, the loads of the first lap are as early as a prefetch.
  constexpr int kFirst = Config::pdl == kNextAfterExit ? Config::stages : 0;
#pragma unroll 1
  for (int step = kFirst; step < min(job.steps, Config::prefetch); ++step) {
    a.prefetch(job.first_step + step);
    b.prefetch(job.first_step + step);
  }
}

// Walks the block's jobs from where prefetch_first_steps ends.
class Scout {
 public:
  __device__ Scout(const GemmParams& params, const GemmMaps& maps)
      : Scout(params, maps, Tiles::job(params.schedule, Tiles::first_index())) {}

  __device__ __forceinline__ void prefetch_step(const GemmParams& params, const GemmMaps& maps) {
    if (step_ >= end_) {
      if (!Tiles::kPersistent || index_ + params.schedule.clusters >= params.schedule.jobs) return;
      index_ += params.schedule.clusters;
      const Job job = Tiles::job(params.schedule, index_);
      a_ = OperandA(params, maps, job);
      b_ = OperandB(params, maps, job);
      step_ = job.first_step;
      end_ = step_ + job.steps;
    }
    a_.prefetch(step_);
    b_.prefetch(step_);
    ++step_;
  }

 private:
  __device__ Scout(const GemmParams& params, const GemmMaps& maps, const Job& job)
      : a_(params, maps, job),
        b_(params, maps, job),
        step_(job.first_step + Config::prefetch),
        end_(job.first_step + job.steps) {}

  OperandA a_;
  OperandB b_;
  int step_;
  int end_;
  u32 index_ = Tiles::first_index();
};

}  // namespace tilehound::hopper
