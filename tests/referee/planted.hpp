// The family in planted/, and problems to run it on.
#pragma once

#include <vector>

#include "ops/gemm/problem.hpp"
#include "planted/flaws.h"
#include "support/paths.hpp"

namespace tilehound::planted {

inline jit::Program program(const Problem& problem, Flaw flaw, const gpu::Device& device) {
  static const Family& family = load_family(test_data("referee/planted"));
  return problem.program(device, {&family, {static_cast<int>(flaw)}});
}

inline ProblemPtr scored_problem() { return gemm::make_problem({.m = kM, .n = kN, .k = kK}); }

inline std::vector<Flaw> all_flaws() {
  std::vector<Flaw> flaws;
  for (int i = 0; i <= static_cast<int>(Flaw::kSpins); ++i) flaws.push_back(static_cast<Flaw>(i));
  return flaws;
}

}  // namespace tilehound::planted
