// What an SM limit and batch invariance ask of a GEMM kernel. Nothing here allocates.
#pragma once

#include <string_view>

#include "gpu/device.hpp"
#include "ops/gemm/shape.hpp"
#include "ops/objective.hpp"

namespace tilehound::gemm {

// Why a kernel that is launched this way would break the constraints; null if it keeps them.
const char* violation(const Constraints& constraints, const GemmLaunch& launch, const Shape& shape);

// The same for what a launch description does not show: the order in which a block adds up K.
const char* violation(const Constraints& constraints, std::string_view family, const Shape& shape,
                      const gpu::Device& device);

}  // namespace tilehound::gemm
