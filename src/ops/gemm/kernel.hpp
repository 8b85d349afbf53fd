// The one launcher of GEMM kernels. It knows a kernel only by the launch description in its cubin.
#pragma once

#include "gpu/device.hpp"
#include "gpu/handles.hpp"
#include "jit/program.hpp"
#include "ops/gemm/shape.hpp"

namespace tilehound::gemm {

// No kernel may ask for more scratch memory than the baselines get.
constexpr size_t kMaxScratchBytes = size_t{64} << 20;

// Needs no GPU. Throws Cause::kCompile if the description is missing, absurd, or of an unknown version.
GemmLaunch read_launch(const jit::Cubin& cubin);

// Why a kernel cannot take this call; null if it can. Scratch is not looked at.
const char* objection(const GemmLaunch& launch, const GemmKind& kind, const GemmParams& call);

// A kernel loaded into the current context. Its const members are thread-safe, and allocate nothing.
// In a call, M, N and batch are from 1 to kMaxExtent, and `schedule` is ignored.
class Kernel {
 public:
  Kernel(const jit::Cubin& cubin, const gpu::Device& device);

  const GemmLaunch& description() const { return launch_; }

  // What call.scratch must point to, aligned to 16 bytes.
  size_t scratch_bytes(const GemmParams& call) const;

  // The call must be without objection.
  void launch(const GemmParams& call, CUstream stream) const;

 private:
  GemmLaunch launch_;
  gpu::Module module_;
  CUfunction main_ = nullptr;
  CUfunction finish_ = nullptr;
  u32 resident_clusters_ = 0;
};

}  // namespace tilehound::gemm
