// A GEMM call in the terms of the vendor layer.
#pragma once

#include "gemm/launch.h"
#include "vendor/cublas.hpp"

namespace tilehound::gemm {

inline vendor::Element vendor_element(Dtype type) {
  if (type == Dtype::kF16) return vendor::Element::kF16;
  return type == Dtype::kBf16 ? vendor::Element::kBf16 : vendor::Element::kF32;
}

inline vendor::Matmul vendor_matmul(const GemmKind& kind, const GemmParams& call) {
  return {.in = vendor_element(kind.in),
          .out = vendor_element(kind.out),
          .a_k_major = kind.a_k_major,
          .b_k_major = kind.b_k_major,
          .bias = kind.bias,
          .m = call.m,
          .n = call.n,
          .k = call.k,
          .batch = call.batch,
          .lda = call.lda,
          .ldb = call.ldb,
          .ldc = kind.reads_c ? call.ldc : 0,
          .ldd = call.ldd,
          .stride_a = call.stride_a,
          .stride_b = call.stride_b,
          .stride_c = kind.reads_c ? call.stride_c : 0,
          .stride_d = call.stride_d};
}

inline vendor::Operands vendor_operands(const GemmParams& call) {
  return {.a = call.a,
          .b = call.b,
          .c = call.c,
          .bias = call.bias,
          .d = call.d,
          .alpha = call.alpha,
          .beta = call.beta};
}

}  // namespace tilehound::gemm
