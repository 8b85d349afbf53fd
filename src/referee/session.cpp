#include "referee/session.hpp"

#include <algorithm>
#include <cmath>
#include <span>

#include "base/format.hpp"
#include "ops/workbench.hpp"
#include "referee/statistics.hpp"
#include "referee/trace.hpp"

namespace tilehound::referee {
namespace {

struct NamedCheck {
  Check check;
  const char* name;
};

// A narrow accumulator fails the random check too, but the one before it names the cause.
constexpr NamedCheck kChecksBeforeTiming[] = {
    {Check::kExact, "small integers"},
    {Check::kCancellation, "sums that cancel, which need fp32"},
    {Check::kRandom, "random inputs against FP64"},
    {Check::kExtremes, "extreme values, and NaN where it must not count"}};
constexpr NamedCheck kChecksAfterTiming[] = {
    {Check::kNewValues, "new values at the same addresses"},
    {Check::kLateWriter, "inputs that the previous kernel writes late"}};
// These two leave the error in the workbench's findings.
constexpr auto kErrorCheck = std::span(kChecksBeforeTiming).subspan(2, 1);
constexpr auto kChecksOfCallables = std::span(kChecksBeforeTiming).first(3);

Verdict passed() { return {.outcome = Outcome::kTimed}; }
bool has_failed(const Verdict& verdict) { return verdict.outcome != Outcome::kTimed; }

template <class AnyTrial, class Examinee>
Verdict run_checks(AnyTrial& trial, std::span<const NamedCheck> checks, const Examinee& examinee) {
  for (const auto& [check, name] : checks) {
    const Phase phase(name);
    const std::string fault = trial.check(check, examinee);
    if (!fault.empty()) return {.outcome = Outcome::kWrong, .reason = formatted("on {}: {}", name, fault)};
  }
  return passed();
}

}  // namespace

std::vector<int64_t> held_out_tokens(int64_t tokens) {
  // The last two are for kernels whose loads need a multiple of 8.
  const int64_t half = tokens / 2;
  std::vector<int64_t> counts;
  for (const int64_t count : {half + 1, tokens - 1, half / 8 * 8 + 8, (tokens - 1) / 8 * 8}) {
    const bool is_new = std::find(counts.begin(), counts.end(), count) == counts.end();
    if (count > half && count < tokens && is_new) counts.push_back(count);
  }
  return counts;
}

Session::Session(Track& track, ProblemPtr problem, const Objective& objective)
    : track_(track), problem_(std::move(problem)), target_{track.workbench.device(), objective} {
  const Phase phase("make the trial");
  trial_ = problem_->trial(track.workbench);
  trial_->constrain(objective.constraints);
}

std::vector<Verdict> Session::screen(const std::vector<jit::CubinPtr>& kernels) {
  return time_kernels(kernels, kShortSample, screening_heats(target_.objective.mode));
}

std::vector<Verdict> Session::race_finalists(const std::vector<jit::CubinPtr>& kernels) {
  return time_kernels(kernels, kFullSample, final_heats(target_.objective.mode));
}

void Session::choose_baselines() {
  const Phase phase("choose baselines");
  const int calls = calls_per_sample(*problem_, target_, kShortSample);
  trial_->fill_operands(calls);
  for (const BaselineChoices& baseline : trial_->baselines()) {
    size_t best = 0;
    if (baseline.choices.size() > 1) {
      const std::vector<RaceTime> times = race(*stopwatch(mapped(baseline.choices, &VendorCall::call), calls),
                                               final_heats(target_.objective.mode), /*floor_us=*/0);
      best = std::ranges::min_element(times, {}, &RaceTime::us) - times.begin();
    }
    baselines_.push_back({baseline.name, baseline.choices[best]});
  }
  track_.workbench.synchronize();
}

Verdict Session::judge(const jit::Cubin& kernel, Comparison& comparison) {
  if (Verdict before = check_before_timing(kernel); has_failed(before)) return before;
  const Verdict timing = compare(trial_->call(kernel), comparison);
  // A kernel that is too fast to be true is usually wrong as well, and the check says how.
  const Verdict after = check_after_timing(kernel);
  return has_failed(after) ? after : timing;
}

Verdict Session::verify(const jit::Cubin& kernel) {
  const Verdict before = check_before_timing(kernel);
  return has_failed(before) ? before : check_after_timing(kernel);
}

Verdict Session::judge(const Callable& callable, Comparison& comparison, double& error) {
  const auto check = [&](Trial& any) {
    return run_checks(dynamic_cast<TensorTrial&>(any), kChecksOfCallables, callable.run);
  };
  if (Verdict verdict = check(*trial_); has_failed(verdict)) return verdict;
  error = track_.workbench.read_findings().largest_error;
  Verdict others = check_other_token_counts([&](Trial& other) { return check(other).reason; });
  if (has_failed(others)) return others;

  auto& trial = dynamic_cast<TensorTrial&>(*trial_);
  const int calls = calls_per_sample(*problem_, target_, kFullSample);
  trial.fill_operands(calls);
  std::vector<TensorViews> sets;
  for (int set = 0; set < calls; ++set) sets.push_back(trial.tensors(set));
  const auto [own, baseline] = callable.timed_calls(sets);
  baselines_ = {{.name = "framework", .choice = {baseline}}};
  const Verdict timing = compare(own, comparison);

  // A function can tell that it is being captured, so the check takes the very graphs that were timed.
  const TensorCall repeat = [&](const TensorViews& tensors) {
    compared_->rehearse();
    callable.copy_timed_result(tensors);
  };
  const Verdict after = run_checks(trial, std::span(kChecksAfterTiming).first(1), repeat);
  return has_failed(after) ? after : timing;
}

std::unique_ptr<Stopwatch> Session::stopwatch(std::vector<TimedCall> contenders, int calls) {
  // A graph's first launch often takes 13 µs longer, uploaded or not, and a race drops a kernel on one
  // sample.
  constexpr double kLongestRehearsedUs = 1000;
  std::unique_ptr<Stopwatch> watch = make_stopwatch(track_, target_.objective, std::move(contenders), calls);
  if (limit_us(*problem_, target_.device) < kLongestRehearsedUs) watch->rehearse();
  return watch;
}

std::vector<Verdict> Session::time_kernels(const std::vector<jit::CubinPtr>& kernels, SampleLength length,
                                           const std::vector<Heat>& heats) {
  std::vector<Verdict> verdicts(kernels.size());
  std::vector<double> penalties(kernels.size());
  std::vector<size_t> fit;
  std::vector<TimedCall> contenders;
  for (size_t i = 0; i < kernels.size(); ++i) {
    verdicts[i] = admit(*kernels[i], penalties[i]);
    if (has_failed(verdicts[i])) continue;
    fit.push_back(i);
    contenders.push_back(trial_->call(*kernels[i]));
  }
  if (fit.empty()) return verdicts;

  const int calls = calls_per_sample(*problem_, target_, length);
  const double floor_us = least_possible_us(*problem_, target_.device, calls, target_.objective.warm);
  trial_->fill_operands(calls);
  const std::vector<RaceTime> times = race(*stopwatch(contenders, calls), heats, floor_us);
  for (size_t i = 0; i < fit.size(); ++i) {
    verdicts[fit[i]] = timed(times[i], floor_us);
    verdicts[fit[i]].us *= penalties[fit[i]];
  }
  return verdicts;
}

Verdict Session::compare(const TimedCall& call, Comparison& comparison) {
  const Phase phase("compare");
  // The own kernel has two lanes, to show the noise. Baselines that are the same call share one: timing it
  // twice and taking the better would be biased.
  std::vector<TimedCall> contenders(2, call);
  std::vector<size_t> lanes;
  for (const ChosenBaseline& baseline : baselines_) {
    size_t twin = 0;
    while (baselines_[twin].choice.recipe != baseline.choice.recipe) ++twin;
    const bool shares = twin < lanes.size() && !baseline.choice.recipe.empty();
    lanes.push_back(shares ? lanes[twin] : contenders.size());
    if (!shares) contenders.push_back(baseline.choice.call);
  }

  const int calls = calls_per_sample(*problem_, target_, kFullSample);
  trial_->fill_operands(calls);
  compared_ = stopwatch(contenders, calls);
  sample_evenly(*compared_, comparison_precision(target_.objective.mode));

  std::vector<double> own = compared_->samples(0);
  const std::vector<double> again = compared_->samples(1);
  const double difference = std::abs(median(own) - median(again));
  own.insert(own.end(), again.begin(), again.end());
  comparison = {.us = median(own), .noise = difference / median(own)};
  for (size_t i = 0; i < baselines_.size(); ++i) {
    comparison.baselines.push_back(
        {baselines_[i].name, median(compared_->samples(lanes[i])), baselines_[i].choice.recipe});
  }
  const double floor_us = least_possible_us(*problem_, target_.device, calls, target_.objective.warm);
  return timed({comparison.us, comparison.us + compared_->deducted_us() >= floor_us}, floor_us);
}

Verdict Session::timed(RaceTime time, double floor_us) const {
  if (time.possible) return {.outcome = Outcome::kTimed, .us = time.us};
  return {.outcome = Outcome::kImpossible,
          .reason = formatted("it took {:.2f} us, but the peak rates of {} allow no less than {:.2f} us",
                              time.us, target_.device.name, floor_us)};
}

std::string Session::cannot_run(const jit::Cubin& kernel) {
  const Phase phase("load kernels");
  return can_be_constrained(*problem_, target_.objective) ? trial_->cannot_run(kernel) : kUnconstrainable;
}

Verdict Session::admit(const jit::Cubin& kernel, double& penalty) {
  if (std::string reason = cannot_run(kernel); !reason.empty()) {
    return {.outcome = Outcome::kUnfit, .reason = std::move(reason)};
  }
  const Objective& objective = target_.objective;
  Usage usage{.kernels = 1};
  if (objective.minds(&Usage::workspace_mib) || objective.minds(&Usage::kernels)) {
    usage = trial_->usage(kernel);
  }
  if (objective.minds(&Usage::error)) {
    if (Verdict verdict = run_checks(*trial_, kErrorCheck, kernel); has_failed(verdict)) return verdict;
    usage.error = track_.workbench.read_findings().largest_error;
  }
  penalty = penalty_factor(objective, usage);
  const std::string reason = excess(objective, usage);
  return reason.empty() ? passed() : Verdict{.outcome = Outcome::kUnfit, .reason = reason};
}

Verdict Session::check_before_timing(const jit::Cubin& kernel) {
  double penalty = 1;
  if (Verdict admission = admit(kernel, penalty); has_failed(admission)) return admission;
  if (Verdict verdict = run_checks(*trial_, kChecksBeforeTiming, kernel); has_failed(verdict)) return verdict;
  return check_other_token_counts([&](Trial& other) {
    return other.cannot_run(kernel).empty() ? std::optional(other.check(Check::kExact, kernel))
                                            : std::nullopt;
  });
}

Verdict Session::check_other_token_counts(const std::function<std::optional<std::string>(Trial&)>& fault_in) {
  const Phase phase("other token counts");
  int wanted = 2;
  for (const int64_t tokens : held_out_tokens(problem_->tokens())) {
    const ProblemPtr other = problem_->with_tokens(tokens);
    const std::unique_ptr<Trial> trial = other->trial(track_.workbench);
    trial->constrain(target_.objective.constraints);
    const std::optional<std::string> fault = fault_in(*trial);
    if (!fault) continue;
    if (!fault->empty()) {
      return {.outcome = Outcome::kWrong,
              .reason = formatted("on another token count, {}: {}", other->label(), *fault)};
    }
    if (--wanted == 0) break;
  }
  return passed();
}

Verdict Session::check_after_timing(const jit::Cubin& kernel) {
  if (Verdict verdict = run_checks(*trial_, kChecksAfterTiming, kernel); has_failed(verdict)) return verdict;
  const Phase phase("order of kernels");
  trial_->fill_operands(1);
  const TimedCall call = trial_->call(kernel);
  if (!track_.workbench.lets_next_kernel_overtake([&] { call(0); })) return passed();
  return {
      .outcome = Outcome::kWrong,
      .reason = "it lets the next kernel start before the previous one has ended; wait for that one first"};
}

}  // namespace tilehound::referee
