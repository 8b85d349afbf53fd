// Stands in for attention's choice of a kernel. The checks of the backward pass run a forward one, which
// `emit` has chosen.
#pragma once

#include "jit/program.hpp"
#include "ops/attention/shape.hpp"

namespace tilehound::attention {

struct AttentionProblem {
  explicit AttentionProblem(const Shape& /*shape*/) {}

  int general_config(const gpu::Device& /*device*/) const { return 0; }
  jit::Program program(const gpu::Device& /*device*/, int /*config*/) const {
    return {.headers = "check/forward"};
  }
};

}  // namespace tilehound::attention
