// Decides what a wide search compiles next, by how much its problems want it.
#pragma once

#include <map>

#include "search/run.hpp"
#include "search/table.hpp"

namespace tilehound::search {

class CompileQueue {
 public:
  struct Kernel {
    jit::Program program;
    PendingCubin cubin;  // Not valid until it is started.
    double demand = 0;
    bool faulted = false;  // It has cost a worker, which takes seconds, and is not run on other problems.

    bool is_ready() const { return cubin.valid() && cubin.wait_for(Seconds{0}) == std::future_status::ready; }
  };

  explicit CompileQueue(const Host& host) : host_(host) {}

  Kernel& kernel_for(const Sheet& sheet, const Config& config);

  // One for all problems that share their kernels.
  const std::vector<Candidate>& random_pool(const Sheet& sheet, size_t size);

  // Queues the kernels by the demand since the last call.
  void plan();
  // Starts the most wanted, if the compilers have room.
  void feed();
  bool is_busy() const { return !compiling_.empty(); }

 private:
  const Host& host_;
  std::map<std::string, Kernel> kernels_;
  std::map<std::string, std::vector<Candidate>> pools_;
  std::vector<std::pair<double, Kernel*>> queue_;  // The most wanted last.
  std::vector<const Kernel*> compiling_;
};

}  // namespace tilehound::search
