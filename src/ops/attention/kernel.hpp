// The one launcher of attention kernels. It knows a kernel only by the launch description in its cubin.
#pragma once

#include "gpu/device.hpp"
#include "gpu/grid_launch.hpp"
#include "jit/program.hpp"
#include "ops/attention/shape.hpp"

namespace tilehound::attention {

// No call asks for more scratch memory.
constexpr size_t kMaxScratchBytes = size_t{32} << 20;

// One of Q, K, V and O.
struct Tensor {
  const void* data;
  HeadStrides strides;  // 0 where never stepped over, because a call may have anything there.
  int heads;
  int longest;
  int total;
  bool by_offset = false;  // See AttentionMaps.
  i64 element_bytes = 2;
};

std::array<Tensor, 4> tensors_of(const AttentionParams& call);
TensorMap describe_to_tma(const Tensor& tensor, const AttentionParams& call, int head_size, int box_heads,
                          int box_tokens);

// Sets base2_scale and tanh_scale.
void derive_scales(AttentionParams& call);

// Needs no GPU. Throws Cause::kCompile if the description is missing, absurd, or of an unknown version.
AttentionLaunch read_launch(const jit::Cubin& cubin);

// Why no kernel can take this call, whose shape is supported: its alignment, strides, scale or totals. Null
// if it is valid.
const char* cannot_run(const AttentionParams& call);

// Why this kernel cannot take it; null if it can. Includes the above. Scratch is not looked at.
const char* cannot_run(const AttentionLaunch& launch, const AttentionKind& kind, const AttentionParams& call);

// A kernel loaded into the current context. Its const members are thread-safe, and allocate nothing.
// A call's shape must be supported, and its `schedule` is ignored.
class Kernel {
 public:
  Kernel(const jit::Cubin& cubin, const gpu::Device& device);

  const AttentionLaunch& description() const { return launch_; }

  // What call.scratch should point to, aligned to 16 bytes. If it is null, no tile is cut, which is right but
  // may be slower.
  size_t scratch_bytes(const AttentionParams& call) const;

  // The call must be one that it can run.
  void launch(const AttentionParams& call, CUstream stream) const;

 private:
  AttentionLaunch launch_;
  gpu::Module module_;
  gpu::Function main_;
  gpu::Function finish_;
  int resident_clusters_;
};

}  // namespace tilehound::attention
