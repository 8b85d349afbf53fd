// Compiles many programs at once.
#pragma once

#include <future>
#include <memory>

#include "jit/program.hpp"

namespace tilehound::jit {

// NVRTC's internal locks keep threads from scaling, so the pool compiles in child processes. A child is this
// program, started with kCompileWorkerCommand as its first argument; main() must then return
// run_compile_worker(). Code that does not own main(), such as the C library, calls compile() instead.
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

constexpr const char* kCompileWorkerCommand = "compile-worker";
int run_compile_worker();

}  // namespace tilehound::jit
