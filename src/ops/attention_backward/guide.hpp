#pragma once

#include "ops/guide.hpp"

namespace tilehound::attention_backward {

const Guide& guide();

}  // namespace tilehound::attention_backward
