// A formula's reference: interpreted in FP64 from the textbook definitions, with a running bound on how far
// an honest fp32 evaluation may be off. Host and device both include it.
#pragma once

#ifndef __CUDACC__
#include <cmath>
#endif

#include "gemm/launch.h"

namespace tilehound::check {

constexpr double kPi = 3.14159265358979323846;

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

inline double exact_function(Op op, double x) {
  switch (op) {
    case Op::kNegate:
      return -x;
    case Op::kRelu:
      return x < 0 ? 0 : x;
    case Op::kGelu:
      return x * erfc(-x / sqrt(2.0)) / 2;
    case Op::kGeluTanh:  // (1 + tanh(u)) / 2 would cancel, even in FP64.
      return x / (1 + exp(-2 * sqrt(2 / kPi) * (x + 0.044715 * x * x * x)));
    case Op::kSilu:
      return x / (1 + exp(-x));
    case Op::kSigmoid:
      return 1 / (1 + exp(-x));
    case Op::kTanh:
      return tanh(x);
    case Op::kExp:
      return exp(x);
    default:
      return fabs(x);
  }
}

// `slack` is how far an activation may be off, relative to its own value: also where that is tiny.
inline Bounded reference_function(Op op, Bounded argument, double slack) {
  const auto [x, error] = argument;
  const double value = exact_function(op, x);
  if (op == Op::kNegate || op == Op::kRelu || op == Op::kAbs) return {value, error};
  const double moved =
      fmax(fabs(exact_function(op, x - error) - value), fabs(exact_function(op, x + error) - value));
  // GELU and SiLU have a minimum, which may lie between those two points.
  const double curved = x + error > -1.3 && x - error < -0.7 ? fmin(error * error, 0.3) : 0;
  return {value, moved + curved + slack * (fabs(value) + moved)};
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

// An activation is x * weight(x), so its derivative is the weight plus `rise`.
struct Derivative {
  double weight;
  double rise;
};

inline Derivative exact_derivative(Op op, double x) {
  if (op == Op::kReluBackward) return {x <= 0 ? 0.0 : 1.0, 0};
  if (op == Op::kGeluBackward) return {erfc(-x / sqrt(2.0)) / 2, x * exp(-x * x / 2) / sqrt(2 * kPi)};
  const double linear = op == Op::kSiluBackward ? x : 2 * sqrt(2 / kPi) * x;
  const double cubic = op == Op::kSiluBackward ? 0 : 0.044715 * x * x * linear;
  const double weight = 1 / (1 + exp(-linear - cubic));
  return {weight, (linear + 3 * cubic) * weight / (1 + exp(linear + cubic))};
}

// No derivative but ReLU's is steeper than 1.
inline Bounded reference_derivative(Op op, Bounded argument, double slack) {
  const auto [x, error] = argument;
  const auto [weight, rise] = exact_derivative(op, x);
  if (op == Op::kReluBackward) return {weight, x != 0 && fabs(x) <= error ? 1.0 : 0.0};
  // An exponential is as sensitive to its argument's rounding as that is large.
  return {weight + rise, error + (slack + 0x1p-22 * x * x) * (weight + fabs(rise)) + 0x1p-40};
}

// Before it is rounded to `out`.
inline Bounded reference_formula(const Formula& formula, const ReferenceTerms& terms, Dtype out) {
  const double slack = out == Dtype::kBf16 ? 0x1p-8 : out == Dtype::kF16 ? 0x1p-9 : 0x1p-20;
  Bounded stack[Formula::kMaxOps / 2 + 1];
  int depth = 0;
  int constants = 0;
  for (int i = 0; i < Formula::kMaxOps && formula.ops[i] != Op::kEnd; ++i) {
    const Op op = formula.ops[i];
    depth -= arity(op);
    Bounded& top = stack[depth++];
    if (op >= Op::kReluBackward) {
      top = reference_operation(Op::kMultiply, top, reference_derivative(op, stack[depth], slack));
    } else if (arity(op) == 2) {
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
