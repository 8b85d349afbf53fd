// Attention's backward pass on the workbench.
#pragma once

#include "ops/attention/shape.hpp"
#include "ops/trial.hpp"

namespace tilehound::attention_backward {

std::unique_ptr<Trial> make_trial(const attention::Shape& shape, Workbench& workbench);

}  // namespace tilehound::attention_backward
