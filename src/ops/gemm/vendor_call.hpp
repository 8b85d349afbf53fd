// A GEMM call in the terms of the vendor layer.
#pragma once

#include "ops/gemm/shape.hpp"
#include "vendor/cublas.hpp"

namespace tilehound::gemm {

inline vendor::Element vendor_element(Dtype type) {
  using vendor::Element;
  constexpr std::array kElements = {Element::kF16, Element::kBf16, Element::kF32,
                                    Element::kF32, Element::kE4m3, Element::kE5m2};
  return kElements.at(static_cast<size_t>(type));
}

// The formula, if it is one that cuBLASLt fuses; otherwise none.
inline vendor::Activation vendor_activation(const GemmKind& kind) {
  if (kind.formula.empty()) return vendor::Activation::kNone;
  const std::string_view name = epilogue_name(kind);
  if (name == "relu" || name == "bias+relu") return vendor::Activation::kRelu;
  if (name == "gelu_tanh" || name == "bias+gelu_tanh") return vendor::Activation::kGeluTanh;
  return vendor::Activation::kNone;
}

inline vendor::Matmul vendor_matmul(const GemmKind& kind, const GemmParams& call) {
  return {.in = vendor_element(kind.in),
          .out = vendor_element(kind.out),
          .a_k_major = kind.a_k_major,
          .b_k_major = kind.b_k_major,
          .bias = kind.bias,
          .activation = vendor_activation(kind),
          .tf32 = kind.in == Dtype::kTf32,
          .mixed_fp8 = kind.mixed_fp8,
          .fast_sums = kind.fast_sums,
          .scaling = static_cast<vendor::Scaling>(kind.scaling),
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
          .beta = call.beta,
          .a_scales = call.a_scales.data,
          .b_scales = call.b_scales.data};
}

}  // namespace tilehound::gemm
