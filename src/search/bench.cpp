#include "search/bench.hpp"

#include <algorithm>
#include <span>
#include <utility>

#include "base/error.hpp"
#include "jit/compiler.hpp"
#include "ops/fields.hpp"
#include "ops/problem.hpp"

namespace tilehound::search {
namespace {

// A config's predicted time is known if it ranks this high.
constexpr size_t kRankedForPrediction = 32;

void conclude(Report& report, const Verdict& verdict, Status if_right) {
  report.status = verdict.outcome == Outcome::kTimed ? if_right : Status::kFailed;
  if (report.status == Status::kFailed) report.reason = describe(verdict);
}

void measure(Report& report, const jit::CubinPtr& kernel, const Target& target, referee::Referee& referee) {
  const referee::Judgement judgement = referee.judge(*report.entry.problem, target.objective, {kernel});
  report.comparison = judgement.comparison;
  conclude(report, judgement.verdicts.at(0), Status::kMeasured);
}

class Bench {
 public:
  Bench(const std::vector<sources::Entry>& entries, const BenchOptions& options, referee::Referee& referee,
        const db::Database* database, const Host& host)
      : entries_(entries),
        options_(options),
        target_{referee.device(), options.objective},
        referee_(referee),
        database_(database),
        winners_(database != nullptr ? database->winners() : std::vector<db::Winner>{}),
        run_(host, entries, target_.device) {}

  std::vector<Report> run() {
    const auto given = mapped(options_.configs, [](const Config& config) { return to_string(config); });
    std::vector<Report> reports;
    std::vector<size_t> starts{0};
    for (sources::Entry entry : entries_) {
      const std::vector<std::string> planned = std::exchange(entry.planned_configs, {});
      if (given.empty() && planned.empty()) reports.push_back({.entry = entry});
      for (const std::string& config : given.empty() ? planned : given) {
        Report& report = reports.emplace_back(Report{.entry = entry});
        report.choice = Choice::kGiven;
        report.config = config;
      }
      starts.push_back(reports.size());
    }
    run_.for_each(
        [&](size_t i) { measure_problem(std::span(reports).subspan(starts[i], starts[i + 1] - starts[i])); });
    return reports;
  }

 private:
  // One problem's kernels take one turn at the GPU, so that the referee sets up its operands once.
  void measure_problem(std::span<Report> reports) {
    std::vector<Candidate> ranked;
    std::vector<PendingCubin> pending(reports.size());
    for (size_t i = 0; i < reports.size(); ++i) {
      attempt(reports[i], [&] {
        const Problem& problem = *reports[i].entry.problem;
        require_room(problem, target_.device);
        if (ranked.empty())
          ranked =
              first_guesses(options_.strategy, options_.families, problem, target_, kRankedForPrediction);
        if (reports[i].choice != Choice::kGiven) {
          pending[i] = best_known(ranked, reports[i]);
        } else {
          pending[i] = given(
              problem, options_.configs.empty() ? parse_config(reports[i].config) : options_.configs[i]);
        }
        for (const Candidate& candidate : ranked) {
          if (to_string(candidate.config) == reports[i].config)
            reports[i].predicted_us = candidate.predicted_us;
        }
      });
    }

    std::vector<jit::CubinPtr> cubins(reports.size());
    for (size_t i = 0; i < reports.size(); ++i) {
      if (pending[i].valid()) attempt(reports[i], [&] { cubins[i] = run_.await(pending[i]); });
    }

    const auto gpu = run_.take_gpu();
    for (size_t i = 0; i < reports.size() && !run_.stopped(); ++i) {
      if (cubins[i]) attempt(reports[i], [&] { measure(reports[i], cubins[i], target_, referee_); });
    }
  }

  PendingCubin best_known(const std::vector<Candidate>& ranked, Report& report) {
    const Problem& problem = *report.entry.problem;
    if (const db::Winner* winner = find_winner(winners_, problem, target_, options_.families)) {
      report.config = winner->config;
      return already_compiled(database_->cubin(*winner));
    }
    report.choice = Choice::kFirstChoice;
    report.config = to_string(ranked.at(0).config);
    return run_.submit(problem.program(target_.device, ranked[0].config));
  }

  PendingCubin given(const Problem& problem, const Config& config) {
    const std::string obstacle = problem.cannot_implement(target_, config);
    if (!obstacle.empty()) throw Error(Cause::kBadInput, describe({.reason = obstacle}));
    return run_.submit(problem.program(target_.device, config));
  }

  const std::vector<sources::Entry>& entries_;
  const BenchOptions& options_;
  const Target target_;
  referee::Referee& referee_;
  const db::Database* database_;
  const std::vector<db::Winner> winners_;
  Run run_;
};

// Null if this program lacks the winner's GPU, operation or family.
jit::CubinPtr compile_again(const db::Winner& winner) try {
  const std::optional<gpu::Device> device = gpu::device_called(winner.key.gpu);
  if (!device) return nullptr;
  return jit::compile(parse_problem(winner.key.problem)->program(*device, parse_config(winner.config)));
} catch (const Error& error) {
  if (error.cause() != Cause::kBadInput && error.cause() != Cause::kCompile) throw;
  return nullptr;
}

// The checks alone make a dozen calls, so a slower kernel would come near the referee's time limit.
constexpr double kSlowestRunUs = 100'000;
// Samples are sized for a kernel near the hardware limit. One sample of a kernel that is this many times
// slower is long enough to be precise.
constexpr double kOneSampleSlowdown = 20;

void measure_rung(Report& report, const jit::CubinPtr& kernel, const Target& target,
                  referee::Referee& referee) {
  const Problem& problem = *report.entry.problem;
  if (report.predicted_us <= kOneSampleSlowdown * limit_us(problem, target.device))
    return measure(report, kernel, target, referee);
  Verdict verdict = referee.verify(problem, kernel);
  if (verdict.outcome == Outcome::kTimed) verdict = referee.screen(problem, target.objective, {kernel}).at(0);
  report.comparison = {.us = verdict.us};
  conclude(report, verdict, Status::kMeasured);
}

}  // namespace

bool admits(const FamilySet& families, std::string_view config) {
  return !families.only || std::ranges::count(families.named, parse_record(config).name, &Family::name) > 0;
}

const db::Winner* find_winner(const std::vector<db::Winner>& winners, const Problem& problem,
                              const Target& target, const FamilySet& families) {
  const std::string text = problem.text();
  const db::Winner* found = nullptr;
  for (const db::Winner& winner : winners) {
    if (winner.key.problem != text || winner.key.gpu != target.device.name ||
        !admits(families, winner.config))
      continue;
    const Objective objective = parse_objective(winner.key.objective);
    if (objective == target.objective) return &winner;
    if (found == nullptr && objective.constraints == target.objective.constraints) found = &winner;
  }
  return found;
}

std::vector<Report> bench(const std::vector<sources::Entry>& entries, const BenchOptions& options,
                          referee::Referee& referee, const db::Database* database, const Host& host) {
  return Bench(entries, options, referee, database, host).run();
}

std::vector<Report> verify(const std::vector<db::Winner>& winners, referee::Referee& referee,
                           const db::Database& database, const Host& host) {
  std::vector<sources::Entry> entries;
  std::vector<Report> reports;
  for (const db::Winner& winner : winners) {
    entries.push_back({parse_problem(winner.key.problem)});
    reports.push_back({.entry = entries.back(), .config = winner.config});
  }

  Run run(host, entries, referee.device());
  run.for_each([&](size_t index) {
    Report& report = reports[index];
    attempt(report, [&] {
      const jit::CubinPtr cubin = database.cubin(winners[index]);
      const auto gpu = run.take_gpu();
      if (!run.stopped()) conclude(report, referee.verify(*report.entry.problem, cubin), Status::kVerified);
    });
  });
  return reports;
}

bool repair(const db::Winner& damaged, db::Database& database) {
  const jit::CubinPtr cubin = compile_again(damaged);
  if (!cubin || cubin->hash != damaged.cubin_hash) {
    database.remove_winner(damaged.key);
    return false;
  }
  database.set_winner(damaged, *cubin);
  return true;
}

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
