// A decoding step on the workbench. It is timed as a plain Llama's, and checked with every option.
#pragma once

#include "ops/decode/problem.hpp"
#include "ops/trial.hpp"

namespace tilehound::decode {

std::unique_ptr<Trial> make_trial(const Shape& shape, Workbench& workbench);
const char* check_file();

}  // namespace tilehound::decode
