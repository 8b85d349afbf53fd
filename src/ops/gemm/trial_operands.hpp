// Where a trial's operands lie in the workbench's arena.
#pragma once

#include <array>
#include <vector>

#include "check/gemm.h"
#include "ops/gemm/shape.hpp"
#include "ops/workbench.hpp"

namespace tilehound::gemm {

// One set of operands, in the order of Operand, with a guard band on each side of each.
class OperandLayout {
 public:
  enum Operand {
    kA,
    kB,
    kC,
    kBias,
    kRowScale,
    kColumnScale,
    kScalesOfA,
    kScalesOfB,
    kGroupEnds,
    kD,
    kOperands
  };

  struct Region {
    Dtype type = Dtype::kF16;
    size_t elements = 0;  // 0 if the problem lacks this operand.
    size_t begin = 0;     // Of the guard band before it, in bytes from the start of the set.
    size_t end = 0;       // Of the guard band after it.

    size_t data() const { return begin + kGuardBytes; }
    size_t data_end() const { return data() + elements * size_of(type); }
  };

  // Throws Cause::kOutOfMemory if one set does not fit on the GPU.
  OperandLayout(const Shape& shape, Workbench& workbench);

  const Region& operator[](Operand operand) const { return regions_[operand]; }
  size_t bytes() const { return regions_[kD].end; }

  // The call on the set that starts at `set`, with an alpha of 1, and a beta of 1 if it has a C.
  GemmParams call(std::byte* set) const;
  // The same for the check kernels.
  check::DenseGemm dense_gemm(std::byte* set, float alpha, float beta) const;

  // Enqueues standard normal values for one operand of `sets` consecutive sets.
  void fill_normal(Operand operand, std::byte* first_set, int sets) const;
  // The same for all inputs but the group ends and a packed B. FP8's scales lie between 0.5 and 1.
  void fill_inputs(std::byte* first_set, int sets) const;
  // Enqueues a copy to device memory, of which the caller need not keep the source.
  void copy_group_ends(const std::vector<int>& ends, const int* target) const;

 private:
  std::byte* address(Operand operand, std::byte* set) const;

  Shape shape_;
  Workbench& workbench_;
  GemmParams dense_;
  std::array<Region, kOperands> regions_;
};

}  // namespace tilehound::gemm
