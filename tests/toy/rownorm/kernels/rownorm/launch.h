// The contract between a family of this operation and its launcher. A family defines tilehound_launch and
// three kernels, which run in this order:
//
//   tilehound_kernel    a warp for each slice of each row: the slice's sum of squares
//   tilehound_combine   a warp for each row: its factor
//   tilehound_finish    a warp for each row: Y
#pragma once

#include "common/types.h"

namespace tilehound::rownorm {

constexpr int kThreads = 32;

struct Launch {
  int version = 2 << 16;
  int slices = 0;
};

// Y = X / sqrt(mean(X^2)), along each row. Both are dense.
struct Params {
  int rows = 0;
  int columns = 0;
  const float* x = nullptr;
  float* y = nullptr;
  float* scratch = nullptr;  // slices + 1 for each row.
};

}  // namespace tilehound::rownorm
