// The packed matrices of a decoding step's checks, and their dense twins for the reference.
#pragma once

#include "check/packed.cuh"

namespace tilehound::check {

extern "C" __global__ void __launch_bounds__(kPackedWriterThreads, 1)
    write_matrix(const __grid_constant__ DenseGemm gemm, u16* dense) {
  write_weights(gemm);
  for (i64 i = thread_index(); dense != nullptr && i < i64{gemm.n} * gemm.k; i += thread_count()) {
    const auto [weight, row_scale] = weight_at(gemm, 0, i / gemm.k, i % gemm.k);
    dense[i] = gemm.kind.in == Dtype::kF16 ? ptx::narrow<Dtype::kF16>(weight * row_scale)
                                           : ptx::narrow<Dtype::kBf16>(weight * row_scale);
  }
}

}  // namespace tilehound::check
