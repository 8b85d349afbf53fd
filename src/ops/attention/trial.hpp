// Attention on the workbench. Variable lengths are timed at their longest, and checked ragged.
#pragma once

#include <memory>

#include "ops/attention/shape.hpp"
#include "ops/trial.hpp"

namespace tilehound::attention {

std::unique_ptr<Trial> make_trial(const Shape& shape, Workbench& workbench);
const char* check_file();

}  // namespace tilehound::attention
