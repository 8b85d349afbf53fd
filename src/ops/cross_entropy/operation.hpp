#pragma once

#include "ops/operation.hpp"

namespace tilehound::cross_entropy {

extern const Operation kOperation;

}  // namespace tilehound::cross_entropy
