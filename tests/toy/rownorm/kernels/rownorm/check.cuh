// The reference, in FP64, with a thread for each row.
#pragma once

#include "check/elements.cuh"
#include "rownorm/launch.h"

namespace tilehound::check {

extern "C" __global__ void compare_rows(rownorm::Params params, Findings* findings) {
  Tally tally(Dtype::kF32, params.y);
  for (u64 row = thread_index(); row < params.rows; row += thread_count()) {
    const u64 first = row * params.columns;
    double sum = 0;
    for (u64 i = first; i < first + params.columns; ++i) sum += double{params.x[i]} * params.x[i];
    const double factor = rsqrt(sum / params.columns);
    for (u64 i = first; i < first + params.columns; ++i) {
      const double expected = params.x[i] * factor;
      const double tolerance = 0x1p-16 * fabs(expected);
      if (!(fabs(params.y[i] - expected) <= tolerance)) tally.add(i, expected, tolerance);
    }
  }
  tally.report(findings);
}

}  // namespace tilehound::check
