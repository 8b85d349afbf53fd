// cuDNN's fused attention, loaded at run time. Everything here acts on the calling thread's current context.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "ops/attention/cudnn_module/interface.hpp"
#include "vendor/cublas.hpp"

namespace tilehound::vendor {

// Such as "cuDNN 9.19.0". Loads cuDNN; throws Cause::kUnavailable, with how to get it, if it is missing.
std::string cudnn_version();

// The same result with no more of a mask than it needs. cuDNN's fastest engines refuse some masks.
Attention with_simplest_mask(Attention attention);

// One of cuDNN's engines, built for one Attention and bound to one stream. Copies share it.
class AttentionPlan {
 public:
  AttentionPlan(std::shared_ptr<const CudnnEngines> engines, size_t engine)
      : engines_(std::move(engines)), engine_(engine) {}

  // The engine and its knobs.
  std::string name() const { return engines_->name(engine_); }

  // Can be captured in a CUDA graph once it has run. Throws Cause::kUnavailable if cuDNN refuses the call.
  void attend(const AttentionOperands& operands, Workspace workspace) const;

 private:
  std::shared_ptr<const CudnnEngines> engines_;
  size_t engine_;
};

// A cuDNN handle that works on one stream; copies share it. Throws Cause::kUnavailable without cuDNN.
class Cudnn {
 public:
  explicit Cudnn(CUstream stream);

  // Every engine that cuDNN offers and can build within the workspace, its favourite first. Empty if it
  // cannot do this attention. cuDNN compiles each, which can take a second.
  std::vector<AttentionPlan> plans(const Attention& attention, size_t workspace_bytes) const;

 private:
  std::shared_ptr<void> handle_;
};

}  // namespace tilehound::vendor
