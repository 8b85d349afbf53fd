#include "search/ladder.hpp"

#include <algorithm>

namespace tilehound::search {
namespace {

// The checks alone make a dozen calls, so a slower kernel would come near the referee's time limit.
constexpr double kSlowestRunUs = 100'000;
// Samples are sized for a kernel near the hardware limit. One sample of a kernel that is this many times
// slower is long enough to be precise.
constexpr double kOneSampleSlowdown = 20;

void measure_rung(Report& report, const jit::CubinPtr& kernel, const Target& target,
                  referee::Referee& referee) {
  const Problem& problem = *report.entry.problem;
  Verdict verdict;
  if (report.predicted_us > kOneSampleSlowdown * limit_us(problem, target.device)) {
    verdict = referee.verify(problem, kernel);
    if (verdict.outcome == Outcome::kTimed)
      verdict = referee.screen(problem, target.objective, {kernel}).at(0);
    report.comparison = {.us = verdict.us};
  } else {
    const referee::Judgement judgement = referee.judge(problem, target.objective, {kernel});
    verdict = judgement.verdicts.at(0);
    report.comparison = judgement.comparison;
  }
  report.status = verdict.outcome == Outcome::kTimed ? Status::kMeasured : Status::kFailed;
  if (report.status == Status::kFailed) report.reason = describe(verdict);
}

}  // namespace

std::vector<Rung> measure_ladder(const sources::Entry& entry, const std::vector<LadderStep>& steps,
                                 const Target& target, referee::Referee* referee, const Host& host) {
  const Problem& problem = *entry.problem;
  if (referee != nullptr) require_room(problem, target.device);
  std::vector<Rung> rungs;
  std::vector<PendingCubin> kernels(steps.size());
  for (const LadderStep& step : steps) {
    Report report{.entry = entry, .choice = Choice::kGiven, .config = to_string(step.config)};
    if (step.obstacle.empty()) {
      report.predicted_us = problem.profile(target, step.config).predicted_us;
      const bool too_slow = report.predicted_us >
                            std::max(kSlowestRunUs, kOneSampleSlowdown * limit_us(problem, target.device));
      if (referee == nullptr || too_slow) {
        report.status = Status::kPredicted;
      } else {
        kernels[rungs.size()] = host.compile(problem.program(target.device, step.config));
      }
    }
    rungs.push_back({step, std::move(report)});
  }

  const Seconds start = host.clock();
  for (size_t i = 0; i < rungs.size() && !host.interrupted(); ++i) {
    if (!kernels[i].valid()) continue;
    host.progress({.done = i, .total = rungs.size(), .elapsed = host.clock() - start});
    attempt(rungs[i].report, [&] { measure_rung(rungs[i].report, kernels[i].get(), target, *referee); });
  }
  return rungs;
}

}  // namespace tilehound::search
