// What reports and records say of an operation, so that they need not know which there are.
#pragma once

#include <string_view>

#include "ops/problem.hpp"
#include "ops/result.hpp"

namespace tilehound {

struct Operation {
  std::string_view title;      // As within a sentence.
  std::string_view legend;     // A sentence on how to read Problem::label().
  std::string_view baselines;  // Ends the sentence "The baseline is".
};

const Operation& operation_of(const Problem& problem);

// The referee's versions, with the library that has this problem's baselines as the vendor.
Versions versions_for(const Problem& problem, Versions versions);

}  // namespace tilehound
