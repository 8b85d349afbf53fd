#pragma once

#include "ops/operation.hpp"

namespace tilehound::attention {

extern const Operation kOperation;

// Those of its fields that describe the mask.
std::span<const Field> mask_fields();

}  // namespace tilehound::attention
