#pragma once

#include "ops/guide.hpp"

namespace tilehound::attention {

const Guide& guide();

}  // namespace tilehound::attention
