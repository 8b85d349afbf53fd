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

template <class Op>
class Builder;

// One config for one kind, compiled at most once. Reading it takes no lock.
template <class Op>
class Build {
 public:
  Build(const typename Op::Kind& kind, Config config) : kind_(kind), config_(std::move(config)) {}

  bool finished() const { return finished_.load(std::memory_order_acquire); }
  // Null until it has finished, and if it failed.
  const Binary<Op>* binary() const { return finished() && binary_ ? &*binary_ : nullptr; }
  // Once it has finished without a binary.
  const std::string& failure() const { return failure_; }

 private:
  friend class Builder<Op>;

  typename Op::Kind kind_;
  Config config_;
  std::mutex running_;
  std::atomic<bool> finished_ = false;
  std::optional<Binary<Op>> binary_;
  std::string failure_;
};

// Thread-safe.
template <class Op>
class Builder {
 public:
  // jit::compile, or a test's.
  using Compile = jit::CubinPtr (*)(const jit::Program& program);

  Builder(const gpu::Device& device, bool background, Compile compile, Warnings& warnings);

  // In the background it returns at once; otherwise the build has finished. A caller waits only for the build
  // that it asked for.
  const Build<Op>& request(const typename Op::Kind& kind, const Config& config);

  bool in_background() const { return worker_.joinable(); }
  uint64_t compiled() const { return compiled_.load(std::memory_order_relaxed); }

 private:
  void run(Build<Op>& build);
  void work(const std::stop_token& stop);

  const gpu::Device& device_;
  Compile compile_;
  Warnings& warnings_;
  std::atomic<uint64_t> compiled_ = 0;
  std::atomic<bool> warned_of_cache_ = false;

  std::mutex mutex_;  // Guards builds_ and queue_, and is never held while compiling.
  std::map<std::pair<int, std::string>, Build<Op>> builds_;
  std::deque<Build<Op>*> queue_;
  std::condition_variable_any queued_;
  std::jthread worker_;  // Last, so that it is joined before the rest goes.
};

}  // namespace tilehound::runtime
