#include "evolve/comparison.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "ops/family_set.hpp"
#include "referee/statistics.hpp"
#include "search/report.hpp"

namespace tilehound::evolve {
namespace {

// Each is one screening by the referee, of up to three samples.
constexpr size_t kRoundsToChoose = 2;
constexpr size_t kRoundsToCompare = 9;
constexpr size_t kMostRemarks = 8;

struct Samples {
  Verdict verdict{.outcome = Outcome::kTimed};  // The first failure.
  std::vector<double> us;                       // For each round.
};

// Kernels with the same code share their samples, so that noise cannot tell them apart.
std::vector<Samples> sample_in_turn(const Testbed& testbed, const Problem& problem,
                                    const std::vector<jit::CubinPtr>& kernels, size_t rounds) {
  std::map<std::string, Samples> by_hash;
  std::vector<jit::CubinPtr> running;
  for (const jit::CubinPtr& kernel : kernels) {
    if (by_hash.try_emplace(kernel->hash).second) running.push_back(kernel);
  }
  for (size_t round = 0; round < rounds && !running.empty(); ++round) {
    const std::vector<Verdict> verdicts = testbed.referee.screen(problem, testbed.target.objective, running);
    for (size_t i = 0; i < running.size(); ++i) {
      Samples& samples = by_hash[running[i]->hash];
      samples.us.push_back(verdicts.at(i).us);
      if (verdicts[i].outcome != Outcome::kTimed) samples.verdict = verdicts[i];
    }
    std::rotate(running.begin(), running.begin() + 1, running.end());
    std::erase_if(running, [&](const auto& kernel) {
      return by_hash[kernel->hash].verdict.outcome != Outcome::kTimed;
    });
  }
  return mapped(kernels, [&](const jit::CubinPtr& kernel) { return by_hash[kernel->hash]; });
}

std::vector<double> gains_by_round(const Samples& own, const Samples& other) {
  std::vector<double> gains(own.us.size());
  std::ranges::transform(other.us, own.us, gains.begin(), std::divides{});
  return gains;
}

// Null, with the reason, if it did not compile.
jit::CubinPtr compiled(const search::Host& host, const search::PendingCubin& pending,
                       std::string& reason) try {
  return await_compiler(host, pending);
} catch (const Error& error) {
  if (error.cause() != Cause::kCompile) throw;
  reason = error.what();
  return nullptr;
}

}  // namespace

bool is_fatal(const Verdict& verdict, const Problem& problem, const gpu::Device& device,
              const Config& config) {
  return verdict.outcome != Outcome::kTimed && verdict.outcome != Outcome::kUnfit &&
         !base_rules_out(problem, device, config);
}

std::string failure_text(const Verdict& verdict, const Problem& problem, const Config& config) {
  return formatted("{}\n  on {}, with {}", search::describe(verdict), problem.label(), settings_of(config));
}

TimedFamily::TimedFamily(const Testbed& testbed, const Family& family,
                         const std::vector<ProblemPtr>& problems, Trust trust)
    : testbed_(testbed), family_(family), trust_(trust) {
  for (const ProblemPtr& problem : problems) states_.push_back({problem});
}

void TimedFamily::enter(size_t problem, const std::vector<Config>& configs) {
  ProblemState& state = states_[problem];
  const gpu::Device& device = testbed_.target.device;
  for (const Config& other : configs) {
    const Config config = carried_to(family_, other);
    if (std::ranges::count(state.entries, config, &Entry::config) > 0) continue;
    if (other.family != &family_ && base_rules_out(*state.problem, device, config)) continue;
    if (const std::string reason = state.problem->cannot_implement(testbed_.target, config);
        !reason.empty()) {
      throw Error(Cause::kBadInput, reason);
    }
    jit::Program program = state.problem->program(device, config);
    Entry& entry = state.entries.emplace_back(Entry{config, testbed_.host.compile(program)});
    if (trust_ == kTrusted || problem > 0) continue;
    program.source.insert(0, "#ifndef TILEHOUND_DEADLINES\n#define TILEHOUND_DEADLINES\n#endif\n");
    entry.with_deadlines = testbed_.host.compile(program);
  }
}

void TimedFamily::drop(ProblemState& state, Entry& entry, const Verdict& verdict) {
  const std::string text = failure_text(verdict, *state.problem, entry.config);
  if (trust_ == kUntrusted && is_fatal(verdict, *state.problem, testbed_.target.device, entry.config))
    throw Refusal(text);
  entry.dropped = true;
  if (state.first_failure.empty()) state.first_failure = text;
  if (remarks_.size() == kMostRemarks) return;
  remarks_.push_back(formatted("Left out on {}: {} ({})", state.problem->label(), settings_of(entry.config),
                               split(text, '\n')[0]));
}

void TimedFamily::check_with_deadlines() {
  ProblemState& state = states_.at(0);
  for (Entry& entry : state.entries) {
    // The deadlines take registers, so this build may be refused where the real one is not.
    std::string ignored;
    const jit::CubinPtr cubin = compiled(testbed_.host, entry.with_deadlines, ignored);
    if (cubin == nullptr) continue;
    Verdict verdict = testbed_.referee.verify(*state.problem, cubin);
    if (verdict.outcome == Outcome::kFault) verdict.reason += " (a barrier wait that lasts 3 s also ends so)";
    if (verdict.outcome != Outcome::kTimed) drop(state, entry, verdict);
  }
}

std::vector<TimedFamily::Entry*> TimedFamily::fastest_first(ProblemState& state) {
  std::vector<Entry*> entries;
  std::vector<jit::CubinPtr> kernels;
  for (Entry& entry : state.entries) {
    if (entry.dropped) continue;
    Verdict unfit;
    if (jit::CubinPtr cubin = compiled(testbed_.host, entry.cubin, unfit.reason)) {
      entries.push_back(&entry);
      kernels.push_back(std::move(cubin));
    } else {
      drop(state, entry, unfit);
    }
  }
  const std::vector<Samples> samples = sample_in_turn(testbed_, *state.problem, kernels, kRoundsToChoose);
  std::multimap<double, Entry*> by_time;
  for (size_t i = 0; i < entries.size(); ++i) {
    if (samples[i].verdict.outcome == Outcome::kTimed) {
      by_time.emplace(referee::median(samples[i].us), entries[i]);
    } else {
      drop(state, *entries[i], samples[i].verdict);
    }
  }
  return mapped(by_time, [](const auto& timed) { return timed.second; });
}

const TimedFamily::Choice& TimedFamily::choose(size_t problem) {
  ProblemState& state = states_[problem];
  if (state.choice) return *state.choice;
  for (Entry* entry : fastest_first(state)) {
    if (state.choice) {
      if (state.choice->settings.size() < kConfigsKept)
        state.choice->settings.push_back(settings_of(entry->config));
    } else if (const Verdict verdict = testbed_.referee.verify(*state.problem, entry->cubin.get());
               verdict.outcome == Outcome::kTimed) {
      state.choice = {entry->config, entry->cubin.get(), {settings_of(entry->config)}};
    } else {
      drop(state, *entry, verdict);
    }
  }
  if (state.choice) return *state.choice;
  if (trust_ == kUntrusted) throw Refusal(state.first_failure);
  fail(Cause::kUnavailable, "a version that was right before is now {}", state.first_failure);
}

Timing time_against(const Testbed& testbed, size_t index, TimedFamily& candidate, TimedFamily& best,
                    TimedFamily& original) {
  const Problem& problem = candidate.problem(index);
  const TimedFamily::Choice& to_beat = best.choose(index);
  candidate.enter(index, {to_beat.config});
  const TimedFamily::Choice& own = candidate.choose(index);

  const std::vector<Samples> samples = sample_in_turn(
      testbed, problem, {own.cubin, to_beat.cubin, original.choose(index).cubin}, kRoundsToCompare);
  // The versions have run alone without fault, so whatever goes wrong beside the candidate is its doing.
  for (const Samples& each : samples) {
    if (each.verdict.outcome != Outcome::kTimed)
      throw Refusal(failure_text(each.verdict, problem, own.config));
  }
  // Last, so that the checks also catch a kernel that is right only in its first calls.
  const referee::Judgement judgement = testbed.referee.judge(problem, testbed.target.objective, {own.cubin});
  if (!judgement.winner) throw Refusal(failure_text(judgement.verdicts.at(0), problem, own.config));

  const std::vector<double> gains = gains_by_round(samples[0], samples[1]);
  return {.problem = problem.text(),
          .settings = own.settings,
          .us = judgement.comparison.us,
          .gain = referee::median(gains),
          .total_gain = referee::median(gains_by_round(samples[0], samples[2])),
          .noise = referee::relative_error(gains),
          .speedup = speedup(judgement.comparison)};
}

}  // namespace tilehound::evolve
