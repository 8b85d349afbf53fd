// The arguments of the kernels in weight_gradient.cuh. Host and device both include it.
#pragma once

#include "common/types.h"

namespace tilehound::check {

constexpr int kOriginals = 64;  // The columns of an operand that are no copies.

struct Columns {
  void* data;
  Dtype type;
  u64 rows;
  u64 columns;
  u64 stride;
};

struct ExactSum {
  double value;
  double magnitude;  // The sum of the terms' own.
};

}  // namespace tilehound::check
