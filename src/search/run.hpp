// Many problems in flight, each on a thread, so that the GPU serves one while the others wait for kernels.
#pragma once

#include <atomic>
#include <functional>
#include <future>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_set>
#include <vector>

#include "ops/problem.hpp"
#include "referee/referee.hpp"
#include "search/pace.hpp"
#include "sources/sources.hpp"

namespace tilehound::search {

using PendingCubin = std::shared_future<jit::CubinPtr>;

PendingCubin already_compiled(jit::CubinPtr cubin);

// Waits for the kernels, and screens them. One that did not compile, or was never submitted, is unfit.
std::vector<Verdict> screen_pending(referee::Referee& referee, const Problem& problem,
                                    const Objective& objective, const std::vector<PendingCubin>& kernels);

struct Progress {
  size_t done = 0;
  size_t total = 0;
  Seconds elapsed{};
  std::optional<Seconds> left;
};

Seconds steady_time();

// What a run needs of the program around it. `progress` is called on the caller's thread, the rest on any.
struct Host {
  std::function<PendingCubin(const jit::Program&)> compile;  // As jit::CompilePool::submit.
  std::function<bool(const jit::Program&)> is_cached = [](const jit::Program&) { return false; };
  std::function<bool()> interrupted = [] { return false; };
  std::function<void(const Progress&)> progress = [](const Progress&) {};
  std::function<Seconds()> clock = steady_time;
};

// Under a large problem the clock moves by a tenth between rounds, so they compare only through a kernel that
// they share.
bool needs_anchor(const Problem& problem, const gpu::Device& device);

// Throws Cause::kOutOfMemory if the operands alone are more than the GPU holds.
void require_room(const Problem& problem, const gpu::Device& device);

// The order in which to take `entries`. With a budget, those with most to gain, or else the heaviest, are
// first. Without, they are shuffled, so that problems that wait for the compiler mix with those that keep the
// GPU busy.
std::vector<size_t> work_order(const std::vector<sources::Entry>& entries, const gpu::Device& device,
                               bool has_budget, const std::vector<double>& gains = {});

class Run {
 public:
  // `candidates` is how many each problem is to screen. With `gains`, which has one for each entry, a budget
  // that is too short for that goes to the problems with most to gain.
  Run(const Host& host, const std::vector<sources::Entry>& entries, const gpu::Device& device,
      int candidates = 0, std::optional<Seconds> budget = std::nullopt,
      const std::vector<double>& gains = {});

  // Calls `work` with the index of each entry, until stopped(). An exception stops the run, and is thrown
  // here.
  void for_each(const std::function<void(size_t)>& work);
  // The same, with the GPU that is to measure all of that entry's kernels.
  void for_each(size_t gpus, const std::function<void(size_t entry, size_t gpu)>& work);

  // The rest is for `work`, and thread-safe.

  // Nothing more may start.
  bool stopped() const;
  // What is left of the budget is for finishing the problems in flight.
  bool closing() const;

  size_t problems() const { return order_.size(); }
  int width(size_t entry) const;
  void advance(size_t entry, size_t candidates);

  PendingCubin submit(const jit::Program& program);
  // Whether submitting it would give the compilers no more work.
  bool is_compiled(const jit::Program& program) const;
  size_t new_programs() const;  // Those submitted that were not in the cache.

  // Null if `until` comes true first. Throws what compiling threw.
  jit::CubinPtr await(const PendingCubin& cubin, bool (Run::*until)() const = &Run::stopped) const;

  // Held during each call of the referee. The wait can be long, so ask stopped() afterwards.
  std::unique_lock<std::mutex> take_gpu(size_t gpu = 0) { return std::unique_lock(gpus_[gpu]); }

 private:
  Seconds elapsed() const { return host_.clock() - start_; }
  bool past(double share_of_budget) const;
  Progress progress() const;

  const Host& host_;
  const Seconds start_;
  const std::optional<Seconds> budget_;
  const std::vector<size_t> order_;
  std::atomic<bool> failed_ = false;
  std::vector<std::mutex> gpus_;

  mutable std::mutex mutex_;  // For what follows.
  Pace pace_;
  std::unordered_set<std::string> submitted_;
};

}  // namespace tilehound::search
