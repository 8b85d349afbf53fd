// The one launcher of weight gradients' kernels. It knows a kernel only by the description in its cubin.
#pragma once

#include "gpu/grid_launch.hpp"
#include "jit/program.hpp"
#include "ops/objective.hpp"
#include "tilehound/tilehound.h"
#include "weight_gradient/launch.h"

namespace tilehound::weight_gradient {

constexpr size_t kScratchBytes = TILEHOUND_WEIGHT_GRADIENT_SCRATCH_BYTES;

// Needs no GPU. Throws Cause::kCompile if the description is missing, absurd, or of an unknown version.
WeightGradientLaunch read_launch(const jit::Cubin& cubin);

// Every kernel is batch-invariant.
inline bool keeps(const Constraints& constraints, int cluster) {
  return constraints.sms == 0 || constraints.sms >= cluster;
}

// A kernel loaded into the current context. Thread-safe.
class Kernel {
 public:
  Kernel(const jit::Cubin& cubin, const gpu::Device& device);

  const WeightGradientLaunch& description() const { return launch_; }
  // An `sm_limit` of 0 is none.
  void launch(WeightGradientParams call, void* scratch, CUstream stream, int sm_limit) const;

 private:
  WeightGradientLaunch launch_;
  gpu::Module module_;
  gpu::Function prepare_;
  gpu::Function main_;
  int clusters_;
};

}  // namespace tilehound::weight_gradient
