// The launcher of routing kernels. It knows a kernel only by the launch description in its cubin.
#pragma once

#include "gpu/grid_launch.hpp"
#include "ops/description.hpp"
#include "route/launch.h"

namespace tilehound::route {

// Needs no GPU. Throws Cause::kCompile if the description is missing, absurd, or of an unknown version.
inline RouteLaunch read_launch(const jit::Cubin& cubin) {
  return read_description<RouteLaunch>(cubin, sizeof(RouteLaunch), [](const RouteLaunch& launch) {
    return all_within({launch.threads, launch.block_tokens}, 1, 1024);
  });
}

// A kernel loaded into the current context. Thread-safe.
class Kernel {
 public:
  Kernel(const jit::Cubin& cubin, const gpu::Device& device)
      : launch_(read_launch(cubin)),
        dependent_(device.compute >= 90),
        module_(gpu::load_module(cubin.image)),
        function_(module_, "tilehound_kernel", launch_.threads) {
    function_.keep_shared_memory_split();
  }

  const RouteLaunch& description() const { return launch_; }

  void launch(RouteParams params, CUstream stream) const {
    void* arguments[] = {&params};
    function_.launch(ceil_div(params.tokens, launch_.block_tokens), dependent_, arguments, stream);
  }

 private:
  RouteLaunch launch_;
  bool dependent_;
  gpu::Module module_;
  gpu::Function function_;
};

}  // namespace tilehound::route
