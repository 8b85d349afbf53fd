#pragma once

#include "ops/operation.hpp"

namespace tilehound::route {

extern const Operation kOperation;

}  // namespace tilehound::route
