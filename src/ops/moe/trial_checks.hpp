// The referee's checks of a mixture of experts. Each has a routing of its own.
#pragma once

#include "ops/moe/kernel.hpp"
#include "ops/trial.hpp"

namespace tilehound::moe {

// What the kernels got wrong; empty if they passed.
std::string run_check(Check check, const Shape& shape, const Kernel& kernel, Workbench& workbench);

}  // namespace tilehound::moe
