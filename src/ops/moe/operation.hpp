#pragma once

#include "ops/operation.hpp"

namespace tilehound::moe {

extern const Operation kOperation;

}  // namespace tilehound::moe
