// The one launcher of cross-entropy kernels. It knows a kernel only by the launch description in its cubin.
#pragma once

#include "cross_entropy/launch.h"
#include "gpu/grid_launch.hpp"
#include "ops/description.hpp"

namespace tilehound::cross_entropy {

// Needs no GPU. Throws Cause::kCompile if the description is missing, absurd, or of an unknown version.
inline CrossEntropyLaunch read_launch(const jit::Cubin& cubin) {
  return read_description<CrossEntropyLaunch>(
      cubin, sizeof(CrossEntropyLaunch), [](const CrossEntropyLaunch& launch) {
        return all_within({launch.threads, launch.blocks_per_sm}, 1, 1024);
      });
}

// A kernel loaded into the current context. Thread-safe.
class Kernel {
 public:
  Kernel(const jit::Cubin& cubin, const gpu::Device& device)
      : launch_(read_launch(cubin)),
        module_(gpu::load_module(cubin.image)),
        function_(module_, "tilehound_kernel", launch_.threads),
        blocks_(std::min(function_.resident_clusters(device), launch_.blocks_per_sm * device.sms)) {}

  void launch(CrossEntropyParams call, CUstream stream) const {
    void* arguments[] = {&call};
    function_.launch(std::min(blocks_, call.rows), false, arguments, stream);
  }

 private:
  CrossEntropyLaunch launch_;
  gpu::Module module_;
  gpu::Function function_;
  int blocks_;
};

}  // namespace tilehound::cross_entropy
