// The quantised matrices of a decoding step's checks, and their dense twins for the reference.
#pragma once

#include "check/decode.h"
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

// A scale has 3 bits, so the twin is exact. The codes' exponents are uniform, and subnormal ones are among
// them.
extern "C" __global__ void write_fp8_matrix(const Fp8Matrix matrix, u32 seed) {
  constexpr float kCodesDeviation = 100;
  const float unit = exp2f(rintf(log2f(matrix.deviation / kCodesDeviation)) - 3);
  for (i64 i = thread_index(); i < i64{matrix.n} * matrix.k; i += thread_count()) {
    const u32 bits = hash(seed, i);
    const u32 code = bits % 127 | bits >> 31 << 7;
    const int place = matrix.scale_index(i / matrix.k, i % matrix.k);
    const u32 of_scale = hash(~seed, place);
    const float scale = unit * ((4 + of_scale % 4) << of_scale / 4 % 2);
    static_cast<unsigned char*>(matrix.codes)[i] = code;
    if (i % matrix.k % kScaleBlock == 0) matrix.scales[place] = scale;
    if (matrix.twin != nullptr) store(matrix.type, matrix.twin, i, scale * from_bits(Dtype::kE4m3, code));
  }
}

}  // namespace tilehound::check
