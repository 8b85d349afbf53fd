#include "evolve/scoring.hpp"

#include <algorithm>
#include <cmath>
#include <map>

#include "base/error.hpp"
#include "evolve/comparison.hpp"
#include "evolve/containment.hpp"
#include "evolve/digest.hpp"
#include "evolve/inspection.hpp"
#include "ops/fields.hpp"
#include "ops/operation.hpp"
#include "search/tune.hpp"

namespace tilehound::evolve {
namespace {

constexpr size_t kMostConfigs = 10;
constexpr size_t kLongestRefusal = 4000;

using Problems = std::vector<ProblemPtr>;

std::vector<Config> stored_configs(const Family& family, const std::optional<Score>& score,
                                   const Problem& problem) {
  if (!score) return {};
  const auto timing = std::ranges::find(score->timings, problem.text(), &Timing::problem);
  if (timing == score->timings.end()) return {};
  return mapped(timing->settings, [&](const std::string& settings) {
    return with_known_settings(default_config(family), settings);
  });
}

void sum_up(Score& score) {
  const auto count = static_cast<double>(score.timings.size());
  score.gain = score.total_gain = score.speedup = 1;
  for (const Timing& timing : score.timings) {
    score.gain *= std::pow(timing.gain, 1 / count);
    score.total_gain *= std::pow(timing.total_gain, 1 / count);
    score.speedup *= std::pow(timing.speedup, 1 / count);
    score.noise = std::hypot(score.noise, timing.noise / count);
  }
}

class Scorer {
 public:
  Scorer(Batch& batch, const Machine& machine, const std::function<void()>& save)
      : batch_(batch),
        testbed_{machine.referee(),
                 machine.host,
                 {machine.referee().device(), parse_objective(batch.task.objective)}},
        gpu_(machine.gpu),
        save_(save),
        problems_(mapped(batch.task.problems, parse_problem)) {}

  void run() {
    if (problems_.empty()) fail(Cause::kBadInput, "the batch has no problems");
    Try& first = find(0);
    if (!first.score || first.score->gpu != testbed_.target.device.name) {
      first.score = tune_first_version(problems_);
      save_();
    }
    score_tries();
    for (Try& tried : batch_.tries) {
      if (tried.profiled_problem && tried.profile.empty() && !testbed_.host.interrupted()) profile(tried);
    }
    if (batch_.exam && !batch_.exam->score && !testbed_.host.interrupted()) examine(*batch_.exam);
  }

 private:
  Try& find(int id) {
    const auto found = std::ranges::find(batch_.tries, id, &Try::id);
    if (found == batch_.tries.end()) fail(Cause::kBadInput, "the batch lacks try {}", id);
    return *found;
  }

  const Family& family_of(const Try& tried) {
    if (!families_.contains(tried.id)) families_.emplace(tried.id, contained_family(tried.files));
    return families_.at(tried.id);
  }

  Score blank_score(int best_id) const {
    const Versions versions = versions_for(*problems_[0], testbed_.referee.versions());
    return {.rival = best_id,
            .gpu = testbed_.target.device.name,
            .software = formatted("driver {}; {}{}{}", versions.driver, versions.compiler,
                                  versions.vendor.empty() ? "" : "; ", versions.vendor)};
  }

  Score refused(int best_id, std::string_view reason) const {
    Score score = blank_score(best_id);
    score.refusal = shortened(reason, kLongestRefusal);
    return score;
  }

  // The search of `tilehound tune`, over one family. With `strict`, a config
  // that misbehaves refuses the family, though the search went on to another.
  Score tune(const Family& family, const Problems& problems, bool strict) {
    db::Database database;
    const auto entries = mapped(problems, [](const ProblemPtr& problem) { return sources::Entry{problem}; });
    const search::TuneOptions options{.objective = testbed_.target.objective,
                                      .candidates = batch_.task.candidates,
                                      .families = {.named = {&family}, .only = true}};
    const std::vector<search::Report> reports =
        search::tune(entries, options, testbed_.referee, database, testbed_.host);
    if (testbed_.host.interrupted()) throw Interrupted();

    Score score = blank_score(0);
    for (const search::Report& report : reports) {
      const Problem& problem = *report.entry.problem;
      if (report.status != search::Status::kMeasured)
        return refused(0, formatted("{}: {}", problem.label(), report.reason));
      Timing timing{.problem = problem.text(),
                    .settings = {std::string(parse_record(report.config).rest)},
                    .us = report.comparison.us,
                    .speedup = speedup(report.comparison)};
      std::vector<db::Measurement> measured = database.measurements(
          {problem.text(), testbed_.target.device.name, to_string(testbed_.target.objective)},
          versions_for(problem, testbed_.referee.versions()));
      std::ranges::sort(measured, {}, [](const db::Measurement& each) { return each.verdict.us; });
      for (const auto& [text, hash, verdict] : measured) {
        const Config config = with_settings(default_config(family), parse_record(text).rest);
        if (strict && is_fatal(verdict, problem, testbed_.target.device, config)) {
          return refused(0, failure_text(verdict, problem, config));
        }
        if (verdict.outcome == Outcome::kTimed && text != report.config &&
            timing.settings.size() < kConfigsKept) {
          timing.settings.push_back(settings_of(config));
        }
      }
      score.timings.push_back(std::move(timing));
    }
    sum_up(score);
    return score;
  }

  Score tune_first_version(const Problems& problems) {
    Score score = tune(family_of(find(0)), problems, /*strict=*/false);
    if (!score.refusal.empty())
      fail(Cause::kUnavailable, "the first version cannot be scored: {}", score.refusal);
    return score;
  }

  // Every kernel of the batch is submitted before the first is needed, so that the GPU seldom waits.
  void score_tries() {
    Try& first = find(0);
    Try& best = find(batch_.best);
    TimedFamily original(testbed_, family_of(first), problems_, TimedFamily::kTrusted);
    TimedFamily later_best(testbed_, family_of(best), problems_, TimedFamily::kTrusted);
    TimedFamily& incumbent = best.id == 0 ? original : later_best;
    if (std::ranges::all_of(batch_.tries, [](const Try& tried) { return tried.score.has_value(); })) return;
    for (size_t i = 0; i < problems_.size(); ++i) {
      for (TimedFamily* version : {&incumbent, &original}) {
        version->enter(i, stored_configs(family_of(best), best.score, *problems_[i]));
        version->enter(i, stored_configs(family_of(first), first.score, *problems_[i]));
      }
    }

    std::map<int, TimedFamily> candidates;
    for (Try& tried : batch_.tries) {
      if (tried.score) continue;
      try {
        TimedFamily candidate(testbed_, family_of(tried), problems_, TimedFamily::kUntrusted);
        for (size_t i = 0; i < problems_.size(); ++i) {
          const std::vector<Config> configs =
              configs_to_time(family_of(tried), best, *problems_[i], testbed_.target);
          for (TimedFamily* each : {&incumbent, &original, &candidate}) each->enter(i, configs);
        }
        candidates.emplace(tried.id, std::move(candidate));
      } catch (const Error& error) {
        if (error.cause() != Cause::kBadInput && error.cause() != Cause::kUnavailable) throw;
        tried.score = refused(best.id, error.what());
        save_();
      }
    }

    for (auto& [id, candidate] : candidates) {
      if (testbed_.host.interrupted()) return;
      find(id).score = compare(candidate, incumbent, original, best.id);
      for (size_t i = 0; i < problems_.size(); ++i) {
        if (incumbent.has_chosen(i)) best.score.value().timings.at(i).settings = incumbent.choose(i).settings;
        if (original.has_chosen(i)) first.score->timings.at(i).settings = original.choose(i).settings;
      }
      save_();
    }
  }

  Score compare(TimedFamily& candidate, TimedFamily& incumbent, TimedFamily& original, int best_id) {
    Score score = blank_score(best_id);
    try {
      candidate.check_with_deadlines();
      for (size_t i = 0; i < candidate.problems(); ++i) {
        score.timings.push_back(time_against(testbed_, i, candidate, incumbent, original));
      }
    } catch (const Refusal& refusal) {
      return refused(best_id, refusal.what());
    }
    score.remarks = candidate.remarks();
    sum_up(score);
    return score;
  }

  void profile(Try& tried) {
    try {
      const Problem& problem = *problems_.at(*tried.profiled_problem);
      const std::vector<Config> configs = stored_configs(family_of(tried), tried.score, problem);
      if (configs.empty()) fail(Cause::kUnavailable, "only a try that passed the referee is profiled");
      const jit::CubinPtr cubin = await_compiler(
          testbed_.host, testbed_.host.compile(problem.program(testbed_.target.device, configs[0])));
      tried.profile = profile_digest(problem, *cubin, gpu_);
    } catch (const Error& error) {
      tried.profile = formatted("There is no profile: {}\n", error.what());
    }
    save_();
  }

  // Both are tuned alike, and each is also given the other's fastest configs.
  void examine(Exam& exam) {
    const Try* winner = winner_of(batch_);
    const int id = exam.examinee.value_or(winner != nullptr ? winner->id : batch_.best);
    if (id == 0) return;
    const Problems problems = mapped(batch_.task.held_out, parse_problem);
    const Family& family = family_of(find(id));
    const Family& first = family_of(find(0));
    Score own = tune(family, problems, /*strict=*/true);
    if (own.refusal.empty()) {
      const Score theirs = tune_first_version(problems);
      TimedFamily examinee(testbed_, family, problems, TimedFamily::kUntrusted);
      TimedFamily original(testbed_, first, problems, TimedFamily::kTrusted);
      for (size_t i = 0; i < problems.size(); ++i) {
        for (TimedFamily* each : {&examinee, &original}) {
          each->enter(i, stored_configs(family, own, *problems[i]));
          each->enter(i, stored_configs(first, theirs, *problems[i]));
        }
      }
      own = compare(examinee, original, original, 0);
    }
    exam = {id, own};
    save_();
  }

  Batch& batch_;
  const Testbed testbed_;
  const int gpu_;
  const std::function<void()>& save_;
  const Problems problems_;
  std::map<int, Family> families_;  // By try.
};

}  // namespace

std::vector<Config> configs_to_time(const Family& family, const Try& best, const Problem& problem,
                                    const Target& target) {
  std::vector<Config> configs = stored_configs(family, best.score, problem);
  if (configs.empty())
    configs = {rank_among({.named = {&family}, .only = true}, problem, target, 1).at(0).config};

  // Those that the best version has been timed at go last.
  const Family known = contained_family(best.files);
  const std::vector<Config> old = own_variations(carried_to(known, configs[0]));
  std::vector<Config> variations = own_variations(configs[0]);
  std::stable_partition(variations.begin(), variations.end(), [&](const Config& config) {
    return std::ranges::count(old, carried_to(known, config)) == 0;
  });
  for (Config& config : variations) {
    if (configs.size() < kMostConfigs && std::ranges::count(configs, config) == 0)
      configs.push_back(std::move(config));
  }
  return configs;
}

void score_batch(Batch& batch, const Machine& machine, const std::function<void()>& save) try {
  Scorer(batch, machine, save).run();
} catch (const Interrupted&) {
  // What was in progress goes on waiting.
}

}  // namespace tilehound::evolve
