// The vendor's ways of doing a GEMM problem: in one call, or pieced together from several.
#pragma once

#include "ops/gemm/trial_operands.hpp"
#include "ops/trial.hpp"

namespace tilehound::gemm {

// The call on an operand set.
using SetParams = std::function<GemmParams(int set)>;

// `matmul` is vendor_matmul() of the shape. Empty without cuBLAS.
std::vector<BaselineChoices> find_baselines(const Shape& shape, const vendor::Matmul& matmul,
                                            const SetParams& params, Workbench& workbench);

// The elementwise kernel that follows the vendor's GEMM.
jit::Program unfused_program(const GemmKind& kind, const gpu::Device& device);

}  // namespace tilehound::gemm
