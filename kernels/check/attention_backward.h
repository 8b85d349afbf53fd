// The argument of the kernels that check attention's backward pass. Host and device both include it.
#pragma once

#include "attention_backward/launch.h"
#include "check/workbench.h"

namespace tilehound::check {

struct BackwardCase {
  AttentionKind kind;
  BackwardParams call;
  u32 seed = 0;
  bool ragged = false;  // Otherwise variable lengths and key ranges are whole.
};

// A finding's index is its element's offset, with the gradient (dQ, dK or dV) from this bit on.
constexpr int kGradientBit = 60;

}  // namespace tilehound::check
