// How a group's rows get into the stages.
#pragma once

#include "ptx/tma.cuh"
#include "weight_gradient/ragged/jobs.cuh"

namespace tilehound::ragged {

// Strips past D's edge are not loaded: what is left in their place reaches only accumulators that are never
// stored.
class Loader {
 public:
  __device__ Loader(const WeightGradientParams& params, const Job& job)
      : job_(job),
        strips_of_a_(strips(params.height - job.top, kConsumers)),
        strips_of_b_(strips(params.width - job.left, kStripsOfB)) {}

  // By one thread.
  __device__ __forceinline__ void load(Pipeline pipeline, const WeightGradientMaps& maps) const {
    const Steps steps(job_.rows);
    const int slice_bytes = (strips_of_a_ + strips_of_b_) * kSliceBytes;  // From both blocks.
    u32 barrier = pipeline.acquire(steps.first_slices * slice_bytes);
#pragma unroll 1
    for (int slice = 0; slice < steps.first_slices; ++slice) {
      load_boxes(pipeline.stage_address() + slice * kSliceBytes, maps.a.slices, maps.b.slices,
                 steps.row_of_slice(slice), job_.first_row, barrier);
    }
#pragma unroll 1
    for (int step = 1; step < steps.count; ++step) {
      pipeline.advance();
      barrier = pipeline.acquire(kStepSlices * slice_bytes);
      load_boxes(pipeline.stage_address(), maps.a.steps, maps.b.steps,
                 job_.first_row + steps.row_of_step(step), 0, barrier);
    }
  }

 private:
  static constexpr ptx::Eviction kEviction = ptx::Eviction::kNormal;

  static __device__ int strips(int columns, int most) { return min(ceil_div(max(columns, 0), kStrip), most); }

  // The blocks load every other strip of B, each for both.
  __device__ __forceinline__ void load_boxes(u32 destination, const TensorMap& a, const TensorMap& b, int row,
                                             int first_row, u32 barrier) const {
#pragma unroll
    for (int strip = 0; strip < kConsumers; ++strip) {
      if (strip >= strips_of_a_) break;
      ptx::load_box<kEviction>(destination + strip * kStripBytes, &a,
                               {job_.top + strip * kStrip, row, first_row}, barrier);
    }
#pragma unroll
    for (int pair = 0; pair < kStripsOfB; pair += kCluster) {
      const int strip = pair + own_rank();
      if (strip >= strips_of_b_) break;
      ptx::multicast_box<kEviction>(destination + (kConsumers + strip) * kStripBytes, &b,
                                    {job_.left + strip * kStrip, row, first_row}, barrier,
                                    (1 << kCluster) - 1);
    }
  }

  Job job_;
  int strips_of_a_;
  int strips_of_b_;
};

}  // namespace tilehound::ragged
