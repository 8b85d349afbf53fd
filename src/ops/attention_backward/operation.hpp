#pragma once

#include "ops/operation.hpp"

namespace tilehound::attention_backward {

extern const Operation kOperation;

}  // namespace tilehound::attention_backward
