// Compiles many programs at once.
#pragma once

#include <chrono>
#include <future>
#include <memory>

#include "jit/program.hpp"

namespace tilehound::jit {

// For one program, which takes about a second and 200 MiB. A source can make the compiler go on for ever.
struct CompileLimits {
  std::chrono::seconds time{300};
  size_t bytes = size_t{2} << 30;
};

// NVRTC's internal locks keep threads from scaling, so the pool compiles in child processes. A child is this
// program, started with kCompileWorkerCommand as its first argument; main() must then return
// run_compile_worker(). Code that does not own main(), such as the C library, calls compile() instead.
//
// The children are in a sandbox (base/sandbox.hpp), so a program sees no file but its own headers.
class CompilePool {
 public:
  explicit CompilePool(int jobs, CompileLimits limits = {});
  ~CompilePool();  // Programs that are not finished fail, at once.

  // Thread-safe, and first come, first served. Equal programs are compiled once. The future throws what
  // compile() would.
  std::shared_future<CubinPtr> submit(const Program& program);

  // The warnings and the assembler's report, from compiling it afresh.
  std::shared_future<std::string> submit_for_log(const Program& program);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

constexpr const char* kCompileWorkerCommand = "compile-worker";
int run_compile_worker();

}  // namespace tilehound::jit
