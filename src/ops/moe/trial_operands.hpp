// A layer's operands in the workbench's arena, between guard bands.
#pragma once

#include <span>
#include <vector>

#include "check/moe.h"
#include "ops/moe/kernel.hpp"
#include "ops/operand_set.hpp"

namespace tilehound::moe {

// Hands out an arena piece by piece. With a null start, only bytes() means anything.
class Operands : public OperandSet {
 public:
  using OperandSet::OperandSet;

  void add_weights(Layer& layer, bool biases);
  // x, the ids and their weights.
  void add_tokens(Layer& layer);

  // All but what reserve() gave.
  void fill(Workbench& workbench) const;

 private:
  std::vector<check::PackedFill> packed_fills_;
};

}  // namespace tilehound::moe
