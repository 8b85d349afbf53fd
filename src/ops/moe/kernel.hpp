// The one launcher of a mixture of experts. It knows the kernels only by the launch description in their
// cubin.
#pragma once

#include "gpu/grid_launch.hpp"
#include "jit/program.hpp"
#include "ops/moe/problem.hpp"

namespace tilehound::moe {

struct Experts {
  const void* data = nullptr;
  i64 row_pitch = 0;  // These two are in bytes.
  i64 expert_pitch = 0;
  const void* bias = nullptr;
  const float* scales = nullptr;
};

// A call, but for its scratch memory.
struct Layer {
  Shape shape;
  MoeParams params;  // Up to y.
  Experts gate_up;
  Experts down;
};

// With dense operands that have no address yet, and a plain gate.
Layer dense_layer(const Shape& shape);

size_t scratch_bytes(const Shape& shape, const MoeLaunch& launch);

// Needs no GPU. Throws Cause::kCompile if the description is missing, absurd, or of an unknown version.
MoeLaunch read_launch(const jit::Cubin& cubin);

// Why the kernels cannot take this call; null if they can.
const char* cannot_run(const MoeLaunch& launch, const Shape& shape, const Constraints& constraints);

// The kernels of a cubin, loaded into the current context. Thread-safe.
class Kernel {
 public:
  Kernel(const jit::Cubin& cubin, const gpu::Device& device);

  const MoeLaunch& description() const { return launch_; }
  int launches() const;
  void launch(const Layer& layer, void* scratch, CUstream stream) const;

 private:
  void prepare(MoeParams& params, int second, CUstream stream) const;
  void multiply(const Layer& layer, MoeParams& params, bool second, CUstream stream) const;

  MoeLaunch launch_;
  int sms_;
  gpu::Module module_;
  gpu::Function prepare_;
  gpu::Function sort_alone_;
  gpu::Function sort_in_cluster_;
  gpu::Function up_;
  gpu::Function down_;
  gpu::Function combine_;
};

}  // namespace tilehound::moe
