// Where a prepass leaves A in scratch memory: its rows in FP8, and then its scales, block by block.
#pragma once

#include <cstdint>

#include "gemm/launch.h"

namespace tilehound::gemm {

// Scales are copied four rows at a time.
constexpr int64_t padded_rows(int64_t m) { return ceil_div<int64_t>(m, 4) * 4; }

constexpr double prepass_bytes(const GemmKind& kind, int64_t m, int64_t k, int64_t batch) {
  const int64_t of_matrix = m * k + padded_rows(m) * (k / kScaleBlock) * size_of(Dtype::kF32);
  return static_cast<double>(of_matrix) * static_cast<double>(kind.grouped ? 1 : batch);
}

inline GemmParams with_a_in_scratch(const GemmKind& kind, GemmParams call) {
  const i64 bytes = i64{call.m} * call.k;
  const i64 rows = padded_rows(call.m);
  call.a = call.scratch;
  call.lda = call.k;
  call.stride_a = kind.grouped ? 0 : bytes;
  call.a_scales = {.data = call.scratch + (kind.grouped ? 1 : call.batch) * bytes / size_of(Dtype::kF32),
                   .line_stride = 1,
                   .block_stride = static_cast<int>(rows),
                   .batch_stride = kind.grouped ? 0 : rows * (call.k / kScaleBlock)};
  return call;
}

}  // namespace tilehound::gemm
