// Fields that the structs of moe.h have in common.
#pragma once

#include "ops/arguments.hpp"

namespace tilehound::moe {

inline Dtype read_weight_type(int32_t value) {
  return read_constant(value, "weight_type", "F16, BF16 or F32",
                       std::array{Dtype::kF32, Dtype::kF16, Dtype::kBf16, Dtype::kF32});
}

}  // namespace tilehound::moe
