// What the referee needs of a GEMM: operands, a reference, an error bound and baselines.
#pragma once

#include <memory>

#include "ops/gemm/shape.hpp"
#include "ops/trial.hpp"

namespace tilehound::gemm {

std::unique_ptr<Trial> make_trial(const Shape& shape, Workbench& workbench);
const char* check_file(const Shape& shape);

}  // namespace tilehound::gemm
