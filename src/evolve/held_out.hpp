// Which problems the agent is scored on, and which it never sees.
#pragma once

#include <vector>

#include "evolve/records.hpp"
#include "ops/problem.hpp"

namespace tilehound::evolve {

constexpr size_t kLeastHeldOut = 10;

// Sets the task's two lists. Without `held_out`, they are taken from `problems` if those are many, and are
// otherwise the same problems at other token counts. Throws Cause::kBadInput.
void divide_problems(const std::vector<ProblemPtr>& problems, const std::vector<ProblemPtr>& held_out,
                     Task& task);

}  // namespace tilehound::evolve
