// A weight gradient on the workbench.
#pragma once

#include "ops/trial.hpp"
#include "ops/weight_gradient/problem.hpp"

namespace tilehound::weight_gradient {

std::unique_ptr<Trial> make_trial(const Shape& shape, Workbench& workbench);

}  // namespace tilehound::weight_gradient
