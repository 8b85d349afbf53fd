#pragma once

#include "ops/guide.hpp"

namespace tilehound::route {

const Guide& guide();

}  // namespace tilehound::route
