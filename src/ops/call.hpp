// A call of the C API that has been validated: a problem, and how its operands lie.
#pragma once

#include <algorithm>
#include <array>
#include <bit>

#include "ops/problem.hpp"

namespace tilehound {

// Device addresses, in the order of Operation::operands. Null for what a call does not use.
using Pointers = std::array<const void*, 16>;

// Gives each of a call's pointers, in their order, its address in `at`. Those that are null stay so.
template <class... Operand>
void place(const Pointers& at, Operand*&... operands) {
  const void* const* next = at.data();
  ((operands = operands == nullptr ? nullptr : static_cast<Operand*>(const_cast<void*>(*next)), ++next), ...);
}

// Scratch memory.
struct Workspace {
  void* memory = nullptr;
  size_t bytes = 0;
};

// Only rounded() allocates.
class Call {
 public:
  virtual ~Call() = default;

  virtual const Problem& problem() const = 0;
  // If so, nothing is launched, and nothing else is asked of it.
  virtual bool empty() const = 0;
  virtual Pointers pointers() const = 0;

  // What the cost model is asked about. Sizes that grow from call to call are rounded up, which bounds the
  // kernels that they can compile.
  virtual ProblemPtr rounded() const = 0;
  // A hash that calls share if their rounded() problems are the same.
  virtual uint64_t route_key() const = 0;

  Workspace scratch;
  bool batch_invariant = false;  // Asked of this call alone.
};

// Rounds up to a power of two or one and a half times one, and to a multiple of `least_step`.
inline int bucket_of(int64_t size, unsigned least_step, int64_t most) {
  const int64_t step = std::max(least_step, std::bit_floor(static_cast<unsigned>(size)) / 2);
  return static_cast<int>(std::min((size + step - 1) / step * step, most));
}

}  // namespace tilehound
