// A mixture of experts on the workbench. It is timed without options, and checked with each.
#pragma once

#include "ops/moe/problem.hpp"
#include "ops/trial.hpp"

namespace tilehound::moe {

std::unique_ptr<Trial> make_trial(const Shape& shape, Workbench& workbench);
const char* check_file();

}  // namespace tilehound::moe
