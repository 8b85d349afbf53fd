// Compiles many programs at once.
#pragma once

#include <future>
#include <memory>

#include "jit/program.hpp"

namespace tilehound::jit {

class CompilePool {
 public:
  explicit CompilePool(int jobs);
  ~CompilePool();  // Programs that have not started fail.

  // Thread-safe, and first come, first served. Equal programs are compiled once. The future throws what
  // compile() would.
  std::shared_future<CubinPtr> submit(const Program& program);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace tilehound::jit
