#pragma once

#include "gemm/launch.h"
#include "ops/operation.hpp"

namespace tilehound::gemm {

extern const Operation kOperation;

// How a cubin is launched that was compiled from `config`. Needs no GPU.
GemmLaunch launch_for(const jit::Cubin& cubin, std::string_view config);

}  // namespace tilehound::gemm
