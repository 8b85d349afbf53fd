#pragma once

#include "ops/guide.hpp"

namespace tilehound::moe {

const Guide& guide();

}  // namespace tilehound::moe
