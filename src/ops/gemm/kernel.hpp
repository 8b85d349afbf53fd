// The one launcher of GEMM kernels. It knows a kernel only by the launch description in its cubin.
#pragma once

#include <array>
#include <mutex>

#include "gpu/device.hpp"
#include "gpu/grid_launch.hpp"
#include "jit/program.hpp"
#include "ops/gemm/shape.hpp"

namespace tilehound::gemm {

// No kernel may ask for more scratch memory than the baselines get.
constexpr size_t kMaxScratchBytes = size_t{64} << 20;

// Needs no GPU. Throws Cause::kCompile if the description is missing, absurd, or of an unknown version.
GemmLaunch read_launch(const jit::Cubin& cubin);

// Why a kernel cannot take this call; null if it can. Scratch is not looked at.
const char* cannot_run(const GemmLaunch& launch, const GemmKind& kind, const GemmParams& call);

// A kernel loaded into the current context. Its const members are thread-safe, allocate nothing, and
// wait for no other thread.
// In a call, M, N and batch are from 1 to kMaxExtent, and `schedule` is ignored.
class Kernel {
 public:
  Kernel(const jit::Cubin& cubin, const gpu::Device& device);

  const GemmLaunch& description() const { return launch_; }

  // What call.scratch must point to, aligned to 16 bytes.
  size_t scratch_bytes(const GemmParams& call) const;

  // The call must be one that it can run, within the SM limit, if there is one.
  void launch(const GemmParams& call, CUstream stream, int sm_limit = 0) const;

 private:
  // A call, ready for the driver.
  struct Arguments {
    GemmParams params;  // With its schedule.
    int sm_limit = 0;
    int64_t cut_tiles = 0;
    GemmMapsWith<true> maps{};
  };

  GemmParams run_prepass(GemmParams call, CUstream stream) const;
  Arguments prepare(const GemmParams& call, int sm_limit) const;
  Arguments recall_or_prepare(const GemmParams& call, int sm_limit) const;

  GemmLaunch launch_;
  gpu::Module module_;
  gpu::Function main_;
  gpu::Function finish_;
  gpu::Function prepass_;
  int resident_clusters_;

  // Programs repeat a few sizes and strides with ever new pointers, and only addresses depend on those.
  mutable std::mutex recent_mutex_;
  mutable size_t oldest_ = 0;
  mutable std::array<Arguments, 8> recent_;
};

}  // namespace tilehound::gemm
