// The one launcher of decoding kernels. It knows a kernel only by the launch description in its cubin.
#pragma once

#include "decode/launch.h"
#include "gpu/grid_launch.hpp"
#include "jit/program.hpp"

namespace tilehound::decode {

// Needs no GPU. Throws Cause::kCompile if the description is missing, absurd, or of an unknown version.
DecodeLaunch read_launch(const jit::Cubin& cubin);

// Why a kernel cannot take this call; null if it can.
const char* cannot_run(const DecodeLaunch& launch, const DecodeKind& kind, int tokens);

// A kernel loaded into the current context. Thread-safe.
class Kernel {
 public:
  Kernel(const jit::Cubin& cubin, const gpu::Device& device);

  const DecodeLaunch& description() const { return launch_; }
  void launch(DecodeParams call, CUstream stream) const;

 private:
  DecodeLaunch launch_;
  gpu::Module module_;
  gpu::Function function_;
  int blocks_;
  std::array<TensorMap, kWeightMaps> maps_;
};

}  // namespace tilehound::decode
