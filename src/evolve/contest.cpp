#include "evolve/contest.hpp"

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

struct Laps {
  Verdict verdict{.outcome = Outcome::kTimed};  // The first failure.
  std::vector<double> us;                       // For each round.
};

// Kernels with the same code share their laps, so that noise cannot tell them apart.
std::vector<Laps> run_laps(const Track& track, const Problem& problem,
                           const std::vector<jit::CubinPtr>& kernels, size_t rounds) {
  std::map<std::string, Laps> by_hash;
  std::vector<jit::CubinPtr> running;
  for (const jit::CubinPtr& kernel : kernels) {
    if (by_hash.try_emplace(kernel->hash).second) running.push_back(kernel);
  }
  for (size_t round = 0; round < rounds && !running.empty(); ++round) {
    const std::vector<Verdict> verdicts = track.referee.screen(problem, track.target.objective, running);
    for (size_t i = 0; i < running.size(); ++i) {
      Laps& laps = by_hash[running[i]->hash];
      laps.us.push_back(verdicts.at(i).us);
      if (verdicts[i].outcome != Outcome::kTimed) laps.verdict = verdicts[i];
    }
    std::rotate(running.begin(), running.begin() + 1, running.end());
    std::erase_if(running, [&](const auto& kernel) {
      return by_hash[kernel->hash].verdict.outcome != Outcome::kTimed;
    });
  }
  std::vector<Laps> all(kernels.size());
  std::ranges::transform(kernels, all.begin(),
                         [&](const jit::CubinPtr& kernel) { return by_hash[kernel->hash]; });
  return all;
}

std::vector<double> gains_by_round(const Laps& own, const Laps& other) {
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
         !base_objects(problem, device, config);
}

std::string misdeed_text(const Verdict& verdict, const Problem& problem, const Config& config) {
  return formatted("{}\n  on {}, with {}", search::describe(verdict), problem.label(), settings_of(config));
}

Contestant::Contestant(const Track& track, const Family& family, const std::vector<ProblemPtr>& problems,
                       Trust trust)
    : track_(track), family_(family), trust_(trust) {
  for (const ProblemPtr& problem : problems) lanes_.push_back({problem});
}

void Contestant::enter(size_t problem, const std::vector<Config>& configs) {
  Lane& lane = lanes_[problem];
  const gpu::Device& device = track_.target.device;
  for (const Config& other : configs) {
    const Config config = carried_to(family_, other);
    if (std::ranges::count(lane.entries, config, &Entry::config) > 0) continue;
    if (other.family != &family_ && base_objects(*lane.problem, device, config)) continue;
    if (const std::string reason = objection_to(config, *lane.problem, track_.target); !reason.empty()) {
      throw Error(Cause::kBadInput, reason);
    }
    jit::Program program = lane.problem->program(device, config);
    Entry& entry = lane.entries.emplace_back(Entry{config, track_.host.compile(program)});
    if (trust_ == kTrusted || problem > 0) continue;
    program.source.insert(0, "#ifndef TILEHOUND_DEADLINES\n#define TILEHOUND_DEADLINES\n#endif\n");
    entry.with_deadlines = track_.host.compile(program);
  }
}

void Contestant::drop(Lane& lane, Entry& entry, const Verdict& verdict) {
  const std::string text = misdeed_text(verdict, *lane.problem, entry.config);
  if (trust_ == kUntrusted && is_fatal(verdict, *lane.problem, track_.target.device, entry.config))
    throw Refusal(text);
  entry.dropped = true;
  if (lane.first_loss.empty()) lane.first_loss = text;
  if (remarks_.size() == kMostRemarks) return;
  remarks_.push_back(formatted("Left out on {}: {} ({})", lane.problem->label(), settings_of(entry.config),
                               split(text, '\n')[0]));
}

void Contestant::check_with_deadlines() {
  Lane& lane = lanes_.at(0);
  for (Entry& entry : lane.entries) {
    // The deadlines take registers, so this build may be refused where the real one is not.
    std::string ignored;
    const jit::CubinPtr cubin = compiled(track_.host, entry.with_deadlines, ignored);
    if (cubin == nullptr) continue;
    Verdict verdict = track_.referee.verify(*lane.problem, cubin);
    if (verdict.outcome == Outcome::kFault) verdict.reason += " (a barrier wait that lasts 3 s also ends so)";
    if (verdict.outcome != Outcome::kTimed) drop(lane, entry, verdict);
  }
}

std::vector<Contestant::Entry*> Contestant::fastest_first(Lane& lane) {
  std::vector<Entry*> entries;
  std::vector<jit::CubinPtr> kernels;
  for (Entry& entry : lane.entries) {
    if (entry.dropped) continue;
    Verdict unfit;
    if (jit::CubinPtr cubin = compiled(track_.host, entry.cubin, unfit.reason)) {
      entries.push_back(&entry);
      kernels.push_back(std::move(cubin));
    } else {
      drop(lane, entry, unfit);
    }
  }
  const std::vector<Laps> laps = run_laps(track_, *lane.problem, kernels, kRoundsToChoose);
  std::multimap<double, Entry*> by_time;
  for (size_t i = 0; i < entries.size(); ++i) {
    if (laps[i].verdict.outcome == Outcome::kTimed) {
      by_time.emplace(referee::median(laps[i].us), entries[i]);
    } else {
      drop(lane, *entries[i], laps[i].verdict);
    }
  }
  entries.clear();
  for (const auto& [us, entry] : by_time) entries.push_back(entry);
  return entries;
}

const Contestant::Choice& Contestant::choose(size_t problem) {
  Lane& lane = lanes_[problem];
  if (lane.choice) return *lane.choice;
  for (Entry* entry : fastest_first(lane)) {
    if (lane.choice) {
      if (lane.choice->settings.size() < kConfigsKept)
        lane.choice->settings.push_back(settings_of(entry->config));
    } else if (const Verdict verdict = track_.referee.verify(*lane.problem, entry->cubin.get());
               verdict.outcome == Outcome::kTimed) {
      lane.choice = {entry->config, entry->cubin.get(), {settings_of(entry->config)}};
    } else {
      drop(lane, *entry, verdict);
    }
  }
  if (lane.choice) return *lane.choice;
  if (trust_ == kUntrusted) throw Refusal(lane.first_loss);
  fail(Cause::kUnavailable, "a version that was right before is now {}", lane.first_loss);
}

Timing time_against(const Track& track, size_t index, Contestant& challenger, Contestant& rival,
                    Contestant& original) {
  const Problem& problem = challenger.problem(index);
  const Contestant::Choice& to_beat = rival.choose(index);
  challenger.enter(index, {to_beat.config});
  const Contestant::Choice& own = challenger.choose(index);

  const std::vector<Laps> laps =
      run_laps(track, problem, {own.cubin, to_beat.cubin, original.choose(index).cubin}, kRoundsToCompare);
  // The versions have run alone without fault, so whatever goes wrong beside the challenger is its doing.
  for (const Laps& each : laps) {
    if (each.verdict.outcome != Outcome::kTimed)
      throw Refusal(misdeed_text(each.verdict, problem, own.config));
  }
  // Last, so that the checks also catch a kernel that is right only in its first calls.
  const referee::Judgement judgement = track.referee.judge(problem, track.target.objective, {own.cubin});
  if (!judgement.winner) throw Refusal(misdeed_text(judgement.verdicts.at(0), problem, own.config));

  const std::vector<double> gains = gains_by_round(laps[0], laps[1]);
  return {.problem = problem.text(),
          .settings = own.settings,
          .us = judgement.comparison.us,
          .gain = referee::median(gains),
          .total_gain = referee::median(gains_by_round(laps[0], laps[2])),
          .noise = referee::relative_error(gains),
          .speedup = speedup(judgement.comparison)};
}

}  // namespace tilehound::evolve
