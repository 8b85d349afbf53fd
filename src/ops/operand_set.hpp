// One set of a trial's operands in the workbench's arena, between guard bands.
#pragma once

#include <span>
#include <vector>

#include "ops/workbench.hpp"

namespace tilehound {

class OperandSet {
 public:
  // With a null `start`, only bytes() means anything.
  explicit OperandSet(std::byte* start) : start_(reinterpret_cast<uintptr_t>(start)) {}

  size_t bytes() const { return bytes_; }

  void* reserve(double bytes);
  void* normal(double elements, Dtype type, float deviation, float mean = 0);

 protected:
  void fill_normals(Workbench& workbench) const;

  std::vector<check::NormalFill> fills_;

 private:
  uintptr_t start_;
  size_t bytes_ = kGuardBytes;
};

// The source may go as soon as this returns.
void upload(const void* target, std::span<const std::byte> source, const Workbench& workbench);

}  // namespace tilehound
