// The family in planted/, and problems to run it on.
#pragma once

#include <vector>

#include "ops/gemm/problem.hpp"
#include "planted/flaws.h"
#include "support/edited.hpp"
#include "support/paths.hpp"

namespace tilehound::planted {

inline Config config(Flaw flaw) {
  static const Family& family = load_family(test_data("referee/planted"));
  return {&family, {static_cast<int>(flaw)}};
}

inline jit::Program program(const Problem& problem, Flaw flaw, const gpu::Device& device) {
  return problem.program(device, config(flaw));
}

// Its error is tiny beside 1, but for negative arguments not beside its own value.
inline jit::Program program_with_cancelling_silu(const Problem& problem, const gpu::Device& device) {
  return edited_program(problem, config(Flaw::kNone), device,
                        {"gemm/formula.cuh", "Activations::silu(x)", "x / 2 * (1 + tanhf(x / 2))"});
}

inline ProblemPtr activated_problem(std::string_view out) {
  return parse_problem(formatted("gemm:m={},n={},k={},dtype=bf16,out={},epilogue=silu", kM, kN, kK, out));
}

inline ProblemPtr scored_problem() { return gemm::make_problem({.m = kM, .n = kN, .k = kK}); }

inline std::vector<Flaw> all_flaws() {
  std::vector<Flaw> flaws;
  for (int i = 0; i <= static_cast<int>(Flaw::kSpins); ++i) flaws.push_back(static_cast<Flaw>(i));
  return flaws;
}

}  // namespace tilehound::planted
