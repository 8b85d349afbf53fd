// Cross-entropy on the workbench.
#pragma once

#include "ops/cross_entropy/problem.hpp"
#include "ops/trial.hpp"

namespace tilehound::cross_entropy {

std::unique_ptr<Trial> make_trial(const Shape& shape, Workbench& workbench);

}  // namespace tilehound::cross_entropy
