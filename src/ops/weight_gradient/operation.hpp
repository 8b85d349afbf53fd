#pragma once

#include "ops/operation.hpp"

namespace tilehound::weight_gradient {

extern const Operation kOperation;

}  // namespace tilehound::weight_gradient
