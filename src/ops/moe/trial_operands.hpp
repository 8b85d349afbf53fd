// A layer's operands in the workbench's arena, between guard bands.
#pragma once

#include <span>
#include <vector>

#include "check/moe.h"
#include "ops/moe/kernel.hpp"
#include "ops/workbench.hpp"

namespace tilehound::moe {

// Hands out an arena piece by piece. With a null start, only bytes() means anything.
class Operands {
 public:
  explicit Operands(std::byte* start) : start_(reinterpret_cast<uintptr_t>(start)) {}

  size_t bytes() const { return bytes_; }

  void* reserve(double bytes);
  void* normal(double elements, Dtype type, float deviation, float mean = 0);
  void add_weights(Layer& layer, bool biases);
  // x, the ids and their weights.
  void add_tokens(Layer& layer);

  // All but what reserve() gave.
  void fill(Workbench& workbench) const;

 private:
  uintptr_t start_;
  size_t bytes_ = kGuardBytes;
  std::vector<check::NormalFill> fills_;
  std::vector<check::PackedFill> packed_fills_;
};

// The source may go as soon as this returns.
void upload(const void* target, std::span<const std::byte> source, const Workbench& workbench);

}  // namespace tilehound::moe
