#pragma once

#include "ops/guide.hpp"

namespace tilehound::weight_gradient {

const Guide& guide();

}  // namespace tilehound::weight_gradient
