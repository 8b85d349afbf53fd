// A formula's reference: interpreted in FP64 from the textbook definitions, with a running bound on how far
// an honest fp32 evaluation may be off. Host and device both include it.
#pragma once

#ifndef __CUDACC__
#include <cmath>
#endif

#include "gemm/launch.h"

namespace tilehound::check {

struct Bounded {
  double value = 0;
  double error = 0;  // Not finite where fp32 may overflow or divide by zero. Any result is then right.
};

struct ReferenceTerms {
  Bounded acc;  // Or the gate.
  Bounded up;
  double bias = 0;
  double up_bias = 0;
  double residual = 0;
  double row_scale = 0;
  double column_scale = 0;
};

inline Bounded reference_value(Op op, const ReferenceTerms& terms) {
  if (op == Op::kAcc || op == Op::kGate) return terms.acc;
  if (op == Op::kUp) return terms.up;
  if (op == Op::kBias || op == Op::kGateBias) return {terms.bias};
  if (op == Op::kUpBias) return {terms.up_bias};
  if (op == Op::kResidual) return {terms.residual};
  return {op == Op::kRowScale ? terms.row_scale : terms.column_scale};
}

// `slack` is how far a tanh or an erf may be off.
inline Bounded reference_function(Op op, Bounded argument, double slack) {
  constexpr double kSteepest = 1.13;  // Of GELU; SiLU's slope is less.
  constexpr double kPi = 3.14159265358979323846;
  const auto [x, error] = argument;
  const double gated_error = kSteepest * error + (fabs(x) + error) * slack / 2;
  switch (op) {
    case Op::kNegate:
      return {-x, error};
    case Op::kRelu:
      return {x < 0 ? 0 : x, error};
    case Op::kGelu:
      return {x * erfc(-x / sqrt(2.0)) / 2, gated_error};
    case Op::kGeluTanh:
      return {x * (1 + tanh(sqrt(2 / kPi) * (x + 0.044715 * x * x * x))) / 2, gated_error};
    case Op::kSilu:
      return {x / (1 + exp(-x)), gated_error};
    case Op::kSigmoid:
      return {1 / (1 + exp(-x)), error / 4 + slack / 2};
    case Op::kTanh:
      return {tanh(x), error + slack};
    case Op::kExp:
      return {exp(x), exp(x + error + 0x1p-22 * (2 + fabs(x))) - exp(x)};
    default:
      return {fabs(x), error};
  }
}

inline Bounded reference_operation(Op op, Bounded x, Bounded y) {
  switch (op) {
    case Op::kAdd:
      return {x.value + y.value, x.error + y.error};
    case Op::kSubtract:
      return {x.value - y.value, x.error + y.error};
    case Op::kMultiply:
      return {x.value * y.value, (fabs(x.value) + x.error) * y.error + fabs(y.value) * x.error};
    case Op::kDivide: {
      const double quotient = x.value / y.value;
      const double error = (x.error + fabs(quotient) * y.error) / fmax(fabs(y.value) - y.error, 0.0);
      return {quotient, error + 0x1p-22 * fabs(quotient)};
    }
    case Op::kMin:
      return {fmin(x.value, y.value), x.error + y.error};
    default:
      return {fmax(x.value, y.value), x.error + y.error};
  }
}

// Before it is rounded to `out`.
inline Bounded reference_formula(const Formula& formula, const ReferenceTerms& terms, Dtype out) {
  const double slack = size_of(out) == 2 ? 0x1p-11 + 0x1p-13 : 0x1p-20;
  Bounded stack[Formula::kMaxOps / 2 + 1];
  int depth = 0;
  int constants = 0;
  for (int i = 0; i < Formula::kMaxOps && formula.ops[i] != Op::kEnd; ++i) {
    const Op op = formula.ops[i];
    depth -= arity(op);
    Bounded& top = stack[depth++];
    if (arity(op) == 2) {
      top = reference_operation(op, top, stack[depth]);
    } else if (arity(op) == 1) {
      top = reference_function(op, top, slack);
    } else {
      top = op == Op::kConstant ? Bounded{formula.constants[constants++]} : reference_value(op, terms);
    }
    top.error += 0x1p-22 * (fabs(top.value) + top.error) + 0x1p-126;
    if (!(fabs(top.value) + top.error < 0x1p126)) return {top.value, exp(1e9)};
  }
  return stack[0];
}

}  // namespace tilehound::check
