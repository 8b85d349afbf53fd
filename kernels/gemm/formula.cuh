// The kind's formula, unrolled at compile time into plain fp32 arithmetic.
#pragma once

#include "common/activations.cuh"
#include "common/derivatives.cuh"
#include "gemm/launch.h"
#include "ptx/math.cuh"

namespace tilehound {

using Activations = common::Activations<Config::kind.out>;
using Derivatives = common::Derivatives<Config::kind.out>;

// What a formula can name, for one element of D. With a gated pair, acc and bias are the gate's.
struct Terms {
  float acc = 0;
  float up = 0;
  float bias = 0;
  float up_bias = 0;
  float residual = 0;
  float row_scale = 0;
  float column_scale = 0;
};

template <Op kOp>
__device__ __forceinline__ float value_of(const Terms& terms) {
  if (kOp == Op::kAcc || kOp == Op::kGate) return terms.acc;
  if (kOp == Op::kUp) return terms.up;
  if (kOp == Op::kBias || kOp == Op::kGateBias) return terms.bias;
  if (kOp == Op::kUpBias) return terms.up_bias;
  if (kOp == Op::kResidual) return terms.residual;
  return kOp == Op::kRowScale ? terms.row_scale : terms.column_scale;
}

template <Op kOp>
__device__ __forceinline__ float apply(float x) {
  if constexpr (kOp == Op::kNegate) return -x;
  if constexpr (kOp == Op::kRelu) return ptx::maximum(x, 0.0F);
  if constexpr (kOp == Op::kGelu) return Activations::gelu(x);
  if constexpr (kOp == Op::kGeluTanh) return Activations::gelu_tanh(x);
  if constexpr (kOp == Op::kSilu) return Activations::silu(x);
  if constexpr (kOp == Op::kSigmoid) return Activations::sigmoid(x);
  if constexpr (kOp == Op::kTanh) return tanhf(x);
  if constexpr (kOp == Op::kExp) return Activations::exp(x);
  if constexpr (kOp == Op::kAbs) return fabsf(x);
}

template <Op kOp>
__device__ __forceinline__ float apply(float x, float y) {
  if constexpr (kOp == Op::kAdd) return x + y;
  if constexpr (kOp == Op::kSubtract) return x - y;
  if constexpr (kOp == Op::kMultiply) return x * y;
  // The exact division calls a subroutine, which would make the assembler serialise wgmma.
  if constexpr (kOp == Op::kDivide) return ptx::divide(x, y);
  if constexpr (kOp == Op::kMin) return ptx::minimum(x, y);
  if constexpr (kOp == Op::kMax) return ptx::maximum(x, y);
  if constexpr (kOp == Op::kReluBackward) return y <= 0 ? 0 : x;
  if constexpr (kOp == Op::kGeluBackward) return x * Derivatives::gelu(y);
  if constexpr (kOp == Op::kGeluTanhBackward) return x * Derivatives::gelu_tanh(y);
  if constexpr (kOp == Op::kSiluBackward) return x * Derivatives::silu(y);
}

// The subexpression whose last op is at kLast.
template <int kLast>
__device__ __forceinline__ float evaluate(const Terms& terms) {
  constexpr Op kOp = Config::kind.formula.ops[kLast];
  if constexpr (kOp == Op::kConstant) {
    constexpr float kValue = Config::kind.formula.constants[Config::kind.formula.count(kOp, kLast)];
    return kValue;
  } else if constexpr (arity(kOp) == 0) {
    return value_of<kOp>(terms);
  } else if constexpr (arity(kOp) == 1) {
    return apply<kOp>(evaluate<kLast - 1>(terms));
  } else {
    return apply<kOp>(evaluate<Config::kind.formula.start_of(kLast - 1) - 1>(terms),
                      evaluate<kLast - 1>(terms));
  }
}

// `terms.residual` comes as C, without beta.
template <int kOps = Config::kind.formula.size()>
__device__ __forceinline__ float evaluate(Terms terms, float beta) {
  if constexpr (kOps > 0) {
    terms.residual *= beta;
    return evaluate<kOps - 1>(terms);
  } else {
    const float value = Config::kind.reads_c ? fmaf(beta, terms.residual, terms.acc) : terms.acc;
    return Config::kind.bias ? value + terms.bias : value;
  }
}

}  // namespace tilehound
