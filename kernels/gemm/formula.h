// A fused epilogue as data: an expression in postfix order. Host and device both include it.
//
// The host's parser makes it, formula.cuh unrolls it at compile time, and the referee interprets it in FP64.
// Stored cubins hold these numbers, so an Op is only ever added at the end of its group.
#pragma once

namespace tilehound {

enum class Op : unsigned char {
  kEnd,

  kAcc,   // alpha * A @ B, with FP8's scales applied.
  kGate,  // The same in the first half of the N columns...
  kUp,    // ...and in the second. D then has N / 2 columns.
  kBias,
  kGateBias,  // The bias's two halves.
  kUpBias,
  kResidual,  // beta * C.
  kRowScale,
  kColumnScale,
  kConstant,  // The next of the formula's constants.

  kNegate = 64,
  kRelu,
  kGelu,
  kGeluTanh,
  kSilu,
  kSigmoid,
  kTanh,
  kExp,
  kAbs,

  kAdd = 128,
  kSubtract,
  kMultiply,
  kDivide,
  kMin,
  kMax,
  kReluBackward,  // The first operand, times the activation's derivative at the second.
  kGeluBackward,
  kGeluTanhBackward,
  kSiluBackward,
};

constexpr int arity(Op op) { return static_cast<int>(op) / 64; }

// Empty, it stands for acc + residual + bias, with the terms that the kind has.
struct Formula {
  static constexpr int kMaxOps = 40;
  static constexpr int kMaxConstants = 6;

  Op ops[kMaxOps] = {};
  float constants[kMaxConstants] = {};

  constexpr bool empty() const { return ops[0] == Op::kEnd; }

  constexpr int size() const {
    int size = 0;
    while (size < kMaxOps && ops[size] != Op::kEnd) ++size;
    return size;
  }

  // Among the ops before `end`.
  constexpr int count(Op op, int end = kMaxOps) const {
    int found = 0;
    for (int i = 0; i < end && ops[i] != Op::kEnd; ++i) found += static_cast<int>(ops[i] == op);
    return found;
  }

  constexpr bool uses(Op op) const { return count(op) > 0; }

  // Where the subexpression begins whose last op is at `last`.
  constexpr int start_of(int last) const {
    for (int missing = arity(ops[last]); missing > 0;) missing += arity(ops[--last]) - 1;
    return last;
  }

  constexpr bool operator==(const Formula& other) const {
    if (empty() || other.empty()) return empty() == other.empty();
    bool equal = true;
    for (int i = 0; i < kMaxOps; ++i) equal &= ops[i] == other.ops[i];
    for (int i = 0; i < kMaxConstants; ++i) equal &= constants[i] == other.constants[i];
    return equal;
  }
};

}  // namespace tilehound
