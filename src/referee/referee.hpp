// The only code that says whether a kernel is right, and how fast it is.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "ops/problem.hpp"
#include "ops/result.hpp"

namespace tilehound::referee {

struct Judgement {
  std::vector<Verdict> verdicts;  // One for each finalist.
  std::optional<size_t> winner;   // The fastest finalist that passed every check.
  Comparison comparison;          // Of the winner, from samples that took no part in choosing it.
};

// One call at a time. A kernel's failure is a verdict. Anything else throws: Cause::kOutOfMemory if the
// problem does not fit on the GPU, after which the referee is still usable.
class Referee {
 public:
  virtual ~Referee() = default;

  virtual const gpu::Device& device() const = 0;
  virtual const Versions& versions() const = 0;

  // What it would compile while it holds the GPU, unless the caller has put that in the cache.
  virtual std::optional<jit::Program> own_program(const Problem& /*problem*/) const { return std::nullopt; }

  // Times the kernels, the close ones more carefully, and checks nothing. One verdict for each.
  virtual std::vector<Verdict> screen(const Problem& problem, const Objective& objective,
                                      const std::vector<jit::CubinPtr>& kernels) = 0;

  // Races the finalists, checks the fastest (the next, if it fails), and compares it with the baselines.
  virtual Judgement judge(const Problem& problem, const Objective& objective,
                          const std::vector<jit::CubinPtr>& finalists) = 0;

  // Only the checks. A kernel that passes gets Outcome::kTimed, with no time.
  virtual Verdict verify(const Problem& problem, const jit::CubinPtr& kernel) = 0;
};

struct Options {
  int gpu = 0;
  // For one kernel's turn, on top of an allowance that grows with the problem.
  std::chrono::milliseconds time_limit{10'000};
  std::function<void(const std::string&)> warn;
};

// Runs kernels in a worker process, which it replaces after a fault or a hang. The worker is this program,
// started with kWorkerCommand as its first argument; main() must then return run_worker().
// Throws Cause::kUnavailable if there is no GPU.
std::unique_ptr<Referee> start_referee(const Options& options);

constexpr const char* kWorkerCommand = "referee-worker";
int run_worker();

}  // namespace tilehound::referee
