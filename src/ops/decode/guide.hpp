#pragma once

#include "ops/guide.hpp"

namespace tilehound::decode {

const Guide& guide();

}  // namespace tilehound::decode
