// The kernels of the GEMM checks, for packed weights. Other problems need not wait for them to compile.
#pragma once

#define TILEHOUND_CHECKS_PACKED
#include "check/gemm.cuh"

namespace tilehound::check {

extern "C" __global__ void write_random_weights(const __grid_constant__ DenseGemm gemm) {
  write_weights(gemm);
}

}  // namespace tilehound::check
