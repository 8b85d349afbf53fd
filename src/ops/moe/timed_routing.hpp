// The routing that a problem is timed with. It is fixed, and the experts' popularity spans a factor of seven.
#pragma once

#include <vector>

#include "ops/moe/problem.hpp"

namespace tilehound::moe {

// [tokens, top]. A token's experts differ where there are enough, and those of other ranks are -1.
std::vector<int> timed_ids(const Shape& shape);

// Of each expert's pairs. With many, they are only those to be expected.
std::vector<int> timed_counts(const Shape& shape);

struct Load {
  double pairs = 0;    // On this rank.
  double experts = 0;  // That have any.
};

Load timed_load(const Shape& shape);

}  // namespace tilehound::moe
