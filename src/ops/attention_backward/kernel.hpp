// The one launcher of backward kernels. It knows a kernel only by the launch description in its cubin.
#pragma once

#include "attention_backward/launch.h"
#include "gpu/grid_launch.hpp"
#include "jit/program.hpp"

namespace tilehound::attention_backward {

// Needs no GPU. Throws Cause::kCompile if the description is missing, absurd, or of an unknown version.
BackwardLaunch read_launch(const jit::Cubin& cubin);

// Why a kernel cannot take a call that is valid; null if it can.
const char* cannot_run(const BackwardLaunch& launch, const AttentionKind& kind, const AttentionParams& call);

// The call's Q, K and V, with dO in the place of O. And its gradients, with dQ in the places of Q and O.
AttentionParams inputs_of(const BackwardParams& call);
AttentionParams gradients_of(const BackwardParams& call);

// A kernel loaded into the current context. Its const members are thread-safe, and allocate nothing. A call's
// schedule and its pointers into scratch memory are ignored.
class Kernel {
 public:
  Kernel(const jit::Cubin& cubin, const gpu::Device& device);

  const BackwardLaunch& description() const { return launch_; }
  size_t scratch_bytes(const BackwardParams& call) const;
  void launch(const BackwardParams& call, void* scratch, CUstream stream) const;

 private:
  // Completes the schedule and the pointers, and returns the bytes of scratch memory.
  size_t arrange(BackwardParams& params, void* scratch) const;

  BackwardLaunch launch_;
  gpu::Module module_;
  gpu::Function prepare_;
  gpu::Function main_;
  int blocks_;
};

}  // namespace tilehound::attention_backward
