// Routing on the workbench.
#pragma once

#include "ops/route/problem.hpp"
#include "ops/trial.hpp"

namespace tilehound::route {

std::unique_ptr<Trial> make_trial(const Shape& shape, Workbench& workbench);

}  // namespace tilehound::route
