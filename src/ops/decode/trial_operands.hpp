// A step's operands in the workbench's arena, between guard bands.
#pragma once

#include <vector>

#include "check/decode.h"
#include "ops/decode/problem.hpp"
#include "ops/workbench.hpp"

namespace tilehound::decode {

// What a call has beyond a plain Llama's, or instead.
struct Variation {
  bool options = false;  // Biases, the heads' norms, a partial rotation of neighbours, a cap and a window.
  int vocabulary = 0;
  int ragged_up_to = 0;  // Sequences have at most this many keys, each its own number.
  bool extreme = false;  // Inputs of very different sizes, far positions, and a token without a slot.
};

class Operands {
 public:
  // With a null `start`, only bytes() means anything.
  Operands(const Shape& shape, const Variation& variation, std::byte* start);

  size_t bytes() const { return bytes_; }
  const DecodeParams& call() const { return call_; }

  // Everything but the outputs.
  void fill(Workbench& workbench) const;

 private:
  void* reserve(double bytes);
  void* normal(double elements, float mean, float deviation, Dtype type);
  void lay_out_layer(DecodeLayer& layer);
  DecodeCursor cursor(int token, u32 random) const;
  std::vector<int> page_table(const std::vector<DecodeCursor>& cursors, u32 seed) const;

  Shape shape_;
  Variation variation_;
  uintptr_t start_;
  size_t bytes_ = kGuardBytes;
  DecodeParams call_;
  std::vector<check::NormalFill> fills_;
};

}  // namespace tilehound::decode
