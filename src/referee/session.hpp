// The referee's work on one problem, in the process that has the GPU.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "ops/result.hpp"
#include "referee/stopwatch.hpp"

namespace tilehound::referee {

// Other token counts in (tokens / 2, tokens) at which a winner must be right too, the most awkward first.
std::vector<int64_t> held_out_tokens(int64_t tokens);

// A framework's function, which allocates its result, and the framework's own call as its baseline.
struct Callable {
  TensorCall run;  // Calls it, and copies the result to the output.
  // Both calls on these operand sets, with nothing left to compile or load. Neither writes the outputs.
  std::function<std::pair<TimedCall, TimedCall>(const std::vector<TensorViews>&)> timed_calls;
  TensorCall copy_timed_result;  // The function's latest on operand set 0, to the output.
};

// It trusts no operand that an earlier session left: a wild kernel may have overwritten anything.
class Session {
 public:
  // Runs no candidate. Throws Cause::kOutOfMemory.
  Session(Track& track, ProblemPtr problem, const Objective& objective);

  // Time the kernels and check nothing: many roughly, or a few with care. Times include penalties.
  std::vector<Verdict> screen(const std::vector<jit::CubinPtr>& kernels);
  std::vector<Verdict> race_finalists(const std::vector<jit::CubinPtr>& kernels);

  // Finds the fastest choice of each baseline, for judge(). Runs no candidate.
  void choose_baselines();

  // The comparison, with checks before and after it. `comparison` means something only if the kernel passes.
  Verdict judge(const jit::Cubin& kernel, Comparison& comparison);

  // The same without the comparison.
  Verdict verify(const jit::Cubin& kernel);

  // For a problem that has a TensorTrial. `error` is as in Usage.
  Verdict judge(const Callable& callable, Comparison& comparison, double& error);

 private:
  struct ChosenBaseline {
    std::string name;
    VendorCall choice;
  };

  std::unique_ptr<Stopwatch> stopwatch(std::vector<TimedCall> contenders, int calls);
  std::vector<Verdict> time_kernels(const std::vector<jit::CubinPtr>& kernels, SampleLength length,
                                    const std::vector<Heat>& heats);
  Verdict compare(const TimedCall& call, Comparison& comparison);
  Verdict timed(RaceTime time, double floor_us) const;

  std::string cannot_run(const jit::Cubin& kernel);
  // Passes a kernel that can run that keeps the objective's limits, and says what its time counts for.
  Verdict admit(const jit::Cubin& kernel, double& penalty);
  Verdict check_before_timing(const jit::Cubin& kernel);
  // `fault_in` returns what Trial::check does, or nothing to pass over a trial.
  Verdict check_other_token_counts(const std::function<std::optional<std::string>(Trial&)>& fault_in);
  Verdict check_after_timing(const jit::Cubin& kernel);

  Track& track_;
  ProblemPtr problem_;
  Target target_;
  std::unique_ptr<Trial> trial_;
  std::vector<ChosenBaseline> baselines_;
  std::unique_ptr<Stopwatch> compared_;  // The last comparison's.
};

}  // namespace tilehound::referee
