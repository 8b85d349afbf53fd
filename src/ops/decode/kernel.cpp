#include "ops/decode/kernel.hpp"

#include "ops/description.hpp"
#include "tilehound/tilehound.h"

namespace tilehound::decode {

DecodeLaunch read_launch(const jit::Cubin& cubin) {
  return read_description<DecodeLaunch>(cubin, sizeof(DecodeLaunch), [](const DecodeLaunch& launch) {
    return all_within({launch.threads, launch.tokens}, 1, 1024) && launch.shared_bytes >= 0 &&
           all_within({launch.scratch_bytes}, kZeroedScratchBytes, TILEHOUND_MAX_SCRATCH_BYTES);
  });
}

const char* cannot_run(const DecodeLaunch& launch, const DecodeKind& kind, int tokens) {
  if (launch.kind != kind) return "it was compiled for another layer";
  return tokens > launch.tokens ? "it takes fewer tokens" : nullptr;
}

Kernel::Kernel(const jit::Cubin& cubin, const gpu::Device& device)
    : launch_(read_launch(cubin)),
      module_(gpu::load_module(cubin.image)),
      function_(module_, "tilehound_kernel", launch_.threads, launch_.shared_bytes),
      blocks_(std::min({function_.resident_clusters(device), device.sms, kMaxDecodeBlocks})) {}

void Kernel::launch(const DecodeParams& call, CUstream stream) const {
  gpu::check(gpu::driver().cuMemsetD8Async(reinterpret_cast<CUdeviceptr>(call.scratch), 0,
                                           kZeroedScratchBytes, stream),
             "clearing scratch memory");
  void* arguments[] = {const_cast<DecodeParams*>(&call)};
  function_.launch_together(blocks_, arguments, stream);
}

}  // namespace tilehound::decode
