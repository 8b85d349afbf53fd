#include "runtime/allocations.hpp"

#include <cstdlib>
#include <new>

namespace {
thread_local size_t allocation_count = 0;
}  // namespace

size_t tilehound::runtime::allocations_so_far() { return allocation_count; }

// Not inlined, or the compiler takes free() for a mismatch with new.
[[gnu::noinline]] void* operator new(size_t bytes, const std::nothrow_t& /*tag*/) noexcept {
  ++allocation_count;
  return std::malloc(bytes == 0 ? 1 : bytes);
}

[[gnu::noinline]] void* operator new(size_t bytes) {
  if (void* memory = operator new(bytes, std::nothrow)) return memory;
  throw std::bad_alloc();
}

[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, size_t /*bytes*/) noexcept { std::free(memory); }
