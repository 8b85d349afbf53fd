#pragma once

#include "ops/guide.hpp"

namespace tilehound::gemm {

const Guide& guide();

}  // namespace tilehound::gemm
