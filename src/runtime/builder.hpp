// Compiles kernels for calls that have no winner, on the caller's thread or on its own.
#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <thread>

#include "ops/family.hpp"
#include "runtime/binary.hpp"
#include "runtime/warnings.hpp"

namespace tilehound::runtime {

// One program, compiled at most once. Reading it takes no lock.
class Build {
 public:
  Build(const Operation& operation, std::string config, jit::Program program)
      : operation_(operation), config_(std::move(config)), program_(std::move(program)) {}

  bool finished() const { return finished_.load(std::memory_order_acquire); }
  // Null until it has finished, and if it failed.
  const Binary* binary() const { return finished() && binary_ ? &*binary_ : nullptr; }
  // Once it has finished without a binary.
  const std::string& failure() const { return failure_; }

 private:
  friend class Builder;

  const Operation& operation_;
  std::string config_;
  jit::Program program_;
  std::mutex running_;
  std::atomic<bool> finished_ = false;
  std::optional<Binary> binary_;
  std::string failure_;
};

// Thread-safe.
class Builder {
 public:
  // jit::compile, or a test's.
  using Compile = jit::CubinPtr (*)(const jit::Program& program);

  Builder(const gpu::Device& device, bool background, Compile compile, Warnings& warnings);

  // In the background it returns at once; otherwise the build has finished. A caller waits only for the build
  // that it asked for.
  const Build& request(const Problem& problem, const Config& config);

  bool in_background() const { return worker_.joinable(); }
  uint64_t compiled() const { return compiled_.load(std::memory_order_relaxed); }

 private:
  void run(Build& build);
  void work(const std::stop_token& stop);

  const gpu::Device& device_;
  Compile compile_;
  Warnings& warnings_;
  std::atomic<uint64_t> compiled_ = 0;
  std::atomic<bool> warned_of_cache_ = false;

  std::mutex mutex_;                     // Guards builds_ and queue_, and is never held while compiling.
  std::map<std::string, Build> builds_;  // By their source.
  std::deque<Build*> queue_;
  std::condition_variable_any queued_;
  std::jthread worker_;  // Last, so that it is joined before the rest goes.
};

}  // namespace tilehound::runtime
