#pragma once

#include "ops/guide.hpp"

namespace tilehound::cross_entropy {

const Guide& guide();

}  // namespace tilehound::cross_entropy
