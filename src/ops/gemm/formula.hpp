// Epilogues as text. Either steps that apply from left to right, "bias+gelu_tanh", or an expression,
// "silu(acc + bias) + residual". docs/fusion.md has the language.
#pragma once

#include <string>
#include <string_view>

#include "gemm/launch.h"

namespace tilehound::gemm {

// Sets the kind's formula, bias and reads_c. "" and "none" are no epilogue. Ignores letter case. Throws
// Cause::kBadInput with the position of the fault.
void set_epilogue(GemmKind& kind, std::string_view text);

// Canonical, and without spaces: "", "bias", "beta", "beta+bias", "bias+swiglu", "max(acc,0.5)". It lives as
// long as the process.
std::string_view epilogue_name(const GemmKind& kind);

// Whether `word` is, or starts with, the name of a step.
bool starts_with_step(std::string_view word);

// A different number for each formula in this process, below 2^15, and 0 for the empty one. For a formula
// that it has seen, it allocates nothing and takes no lock.
int formula_number(const Formula& formula);

// A C++ initialiser.
std::string formula_source(const Formula& formula);

}  // namespace tilehound::gemm
