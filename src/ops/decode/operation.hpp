#pragma once

#include "ops/operation.hpp"

namespace tilehound::decode {

extern const Operation kOperation;

}  // namespace tilehound::decode
