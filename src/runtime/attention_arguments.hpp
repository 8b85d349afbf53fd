// tilehound_attention_args, checked and turned into the runtime's own.
#pragma once

#include "ops/attention/shape.hpp"
#include "runtime/arguments.hpp"

namespace tilehound::runtime {

// A valid call in canonical form: its mask is attention::canonical's, and strides that are never stepped over
// are those of a dense tensor.
struct AttentionCall {
  AttentionKind kind;
  AttentionParams params;
  size_t scratch_bytes = 0;

  bool empty() const { return params.queries == 0; }
  attention::Shape shape() const { return attention::shape_of(kind, params); }
};

// Allocates nothing unless it throws.
AttentionCall read_call(const tilehound_attention_args* given, Purpose purpose);

}  // namespace tilehound::runtime
