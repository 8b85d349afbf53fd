#pragma once

#include "ops/operation.hpp"

namespace tilehound::gemm {

extern const Operation kOperation;

}  // namespace tilehound::gemm
