#include "ops/decode/kernel.hpp"

#include "gpu/tensor_map.hpp"
#include "ops/description.hpp"
#include "tilehound/tilehound.h"

namespace tilehound::decode {
namespace {

TensorMap weight_map(int k) {
  constexpr cuuint64_t kSpan = cuuint64_t{1} << kWeightSpanBits;
  const cuuint64_t sizes[] = {kSpan, kWeightBoxRows, (cuuint64_t{1} << 57) / kSpan};
  const cuuint64_t strides[] = {cuuint64_t{2} * k, kSpan};
  const cuuint32_t box[] = {kWeightBoxK, kWeightBoxRows, 1};
  return gpu::encode_tensor_map(nullptr, Dtype::kBf16, sizes, strides, box);
}

}  // namespace

DecodeLaunch read_launch(const jit::Cubin& cubin) {
  return read_description<DecodeLaunch>(cubin, sizeof(DecodeLaunch), [](const DecodeLaunch& launch) {
    return all_within({launch.threads, launch.tokens, launch.least_blocks}, 1, 1024) &&
           launch.shared_bytes >= 0 &&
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
      blocks_(std::min({function_.resident_clusters(device), device.sms, kMaxDecodeBlocks})),
      maps_{weight_map(launch_.kind.hidden), weight_map(launch_.kind.query_width()),
            weight_map(launch_.kind.intermediate)} {
  if (blocks_ < launch_.least_blocks)
    fail(Cause::kUnavailable, "the kernel needs {} SMs, and has {}", launch_.least_blocks, blocks_);
}

void Kernel::launch(DecodeParams call, CUstream stream) const {
  std::ranges::copy(maps_, call.weight_maps);
  gpu::check(gpu::driver().cuMemsetD8Async(reinterpret_cast<CUdeviceptr>(call.scratch), 0,
                                           kZeroedScratchBytes, stream),
             "clearing scratch memory");
  void* arguments[] = {&call};
  function_.launch_together(blocks_, arguments, stream);
}

}  // namespace tilehound::decode
