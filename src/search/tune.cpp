#include "search/tune.hpp"

#include <algorithm>
#include <array>

#include "base/error.hpp"
#include "common/types.h"
#include "ops/fields.hpp"
#include "ops/operation.hpp"
#include "search/reward.hpp"

namespace tilehound::search {
namespace {

constexpr size_t kFinalists = 3;
constexpr size_t kCompiledWithoutGpu = 3;
// In a long run, compiling would take several times as long as measuring. So once the run has compiled as
// many kernels as this many whole searches, a round takes few new kernels, and otherwise compiled ones.
constexpr size_t kUnrationedSearches = 16;
constexpr size_t kCandidatesForOneNew = 32;
// A trained policy's first few choices gain nearly all that there is. So its problems share as many new
// kernels as this many whole searches would compile. Beyond those, a later round has new ones only while its
// problem has timed less than this part of its candidates.
constexpr size_t kTrainedSearches = 3;
constexpr size_t kEnoughIsOneIn = 16;

// Whether its family is here, and is no longer the one that it was compiled from.
bool has_changed_source(const db::Winner& winner) {
  const std::optional<Config> defaults = known_config(parse_record(winner.config).name);
  return defaults && defaults->family->headers->hash != winner.source_hash;
}

Report winner_report(const sources::Entry& entry, const db::Winner& winner, Status status) {
  return {.entry = entry,
          .status = db::is_replay(winner.key.gpu) ? Status::kReplayed : status,
          .config = winner.config,
          .comparison = winner.comparison};
}

// What the searches of one run share.
struct Tuning {
  const TuneOptions& options;
  const Target target;
  const Versions versions;
  db::Database& database;

  db::Key key(const Problem& problem) const {
    return {problem.text(), target.device.name, to_string(target.objective)};
  }

  db::Provenance provenance(const Problem& problem) const {
    return {versions_for(problem, versions), options.command};
  }

  // The winner that a search is to replace. That of another table's replay counts for nothing.
  std::optional<db::Winner> incumbent(const Problem& problem) const {
    std::optional<db::Winner> winner = database.winner(key(problem));
    if (winner && db::is_replay(target.device.name) && winner->provenance.versions.driver != versions.driver)
      winner.reset();
    return winner;
  }

  std::vector<Candidate> rank(const Problem& problem, size_t count) const {
    return rank_among(options.families, problem, target, count);
  }

  // Whether a family from outside could run the problem, and was never tried on it.
  bool has_untried_family(const Problem& problem) const {
    if (options.families.named.empty() || options.families.only) return false;
    const std::vector<db::Measurement> stored =
        database.measurements(key(problem), provenance(problem).versions);
    return std::ranges::any_of(
        rank(problem, options.families.named.size() + 1), [&](const Candidate& candidate) {
          const Family& family = *candidate.config.family;
          return !is_builtin(family) &&
                 std::ranges::count(stored, family.headers->hash, &db::Measurement::source_hash) == 0;
        });
  }

  // Whether a search of `width` candidates could only repeat the one that chose `winner`.
  bool settles(const Problem& problem, const std::optional<db::Winner>& winner, int width) const {
    if (options.force || options.families.only || !winner || winner->candidates < width) return false;
    return !has_untried_family(problem) && !has_changed_source(*winner) &&
           winner->provenance.versions == provenance(problem).versions;
  }

  // Whether its winners are as good as those of any search of their width.
  bool is_thorough() const {
    const Method method = options.strategy.method;
    return !options.families.only && method != Method::kModel && method != Method::kRandom;
  }

  double gain(const sources::Entry& entry, const std::optional<db::Winner>& winner) const {
    double us = limit_us(*entry.problem, target.device);
    Report unused{.entry = entry};  // The search will fail in the same way, and report it.
    attempt(unused, [&] {
      us = winner ? winner->comparison.us : std::max(us, rank(*entry.problem, 1).at(0).predicted_us);
    });
    return possible_gain(options.reward, entry, target.device, us);
  }
};

// The configs to screen together.
struct Round {
  size_t places = 0;
  size_t new_programs = 0;  // How many more may be ones that the run has not compiled.
  std::vector<Config> configs;
};

struct Compiled {
  std::vector<Config> configs;
  std::vector<jit::CubinPtr> cubins;
  bool complete = true;  // False if the wait for some was cut short.
};

// Where a problem is searched, and how widely at most.
struct Assignment {
  size_t index = 0;  // In the run.
  size_t gpu = 0;
  referee::Referee& referee;
  int widest = 0;
};

// One problem, from ranking to winner.
class Search {
 public:
  Search(const Tuning& tuning, Run& run, const Assignment& assignment, Report& report)
      : tuning_(tuning),
        run_(run),
        assignment_(assignment),
        report_(report),
        problem_(*report.entry.problem),
        key_(tuning.key(problem_)) {}

  void run() {
    require_room(problem_, tuning_.target.device);
    width_ = allowed_width();
    const std::optional<db::Winner> incumbent = tuning_.incumbent(problem_);
    if (tuning_.settles(problem_, incumbent, width_)) {
      report_ = winner_report(report_.entry, *incumbent, Status::kStored);
      return;
    }
    if (!tuning_.options.force && !tuning_.has_untried_family(problem_)) recall_measurements();
    if (const auto own = assignment_.referee.own_program(problem_)) referees_kernels_ = run_.submit(*own);

    const bool complete = screen(first_round(incumbent)) && follow_up(1) && follow_up(2);
    // A search that was cut short must not pass for a wide one, or no later run would finish it.
    if (!complete) width_ = std::min(width_ - 1, static_cast<int>(history_.size()));
    if (complete || !history_.fastest_first().empty()) choose_winner();
  }

 private:
  const FamilySet& families() const { return tuning_.options.families; }

  void recall_measurements() {
    for (const db::Measurement& stored :
         tuning_.database.measurements(key_, tuning_.provenance(problem_).versions)) {
      const std::optional<Config> config = known_config(stored.config);
      if (!config || stored.source_hash != config->family->headers->hash) continue;
      if (!families().only || families().has(*config->family)) history_.record(*config, stored.verdict);
    }
  }

  int allowed_width() const { return std::min(run_.width(assignment_.index), assignment_.widest); }

  std::vector<Candidate> proposals(int round) const {
    const auto compiled = [this](const Config& config) { return is_compiled(config); };
    return tuning_.options.strategy.propose(
        {problem_, tuning_.target, history_, round, quota_after(round, width_), compiled}, families());
  }

  Round open_round(int number, size_t places) const {
    const int candidates = tuning_.options.candidates;
    const size_t ration = ceil_div<size_t>(candidates, kCandidatesForOneNew);
    if (run_.problems() <= kTrainedSearches ||
        !tuning_.options.strategy.is_trained(families(), problem_, tuning_.target))
      return {places, run_.new_programs() >= kUnrationedSearches * candidates ? ration : places};
    if (run_.new_programs() >= kTrainedSearches * candidates) {
      const bool has_enough =
          history_.fastest_first().size() * kEnoughIsOneIn >= static_cast<size_t>(candidates);
      return {places, number > 0 && has_enough ? 0 : ration};
    }
    const size_t whole =
        quota_after(number, candidates) - (number == 0 ? 0 : quota_after(number - 1, candidates));
    return {places, std::max(ration, whole * kTrainedSearches / run_.problems())};
  }

  bool is_untried(const Config& config, const Round& round) const {
    return !history_.has(config) && std::ranges::count(round.configs, config) == 0;
  }

  bool keeps_constraints(const Config& config) const {
    return !tuning_.target.objective.constraints.any() ||
           problem_.cannot_implement(tuning_.target, config).empty();
  }

  bool is_compiled(const Config& config) const { return run_.is_compiled(program(config)); }

  void enter(Round& round, const std::vector<Candidate>& candidates) {
    for (const Candidate& candidate : candidates) {
      predictions_.push_back(candidate);
      if (round.configs.size() == round.places || !is_untried(candidate.config, round)) continue;
      if (!is_compiled(candidate.config)) {
        if (round.new_programs == 0) continue;
        --round.new_programs;
      }
      round.configs.push_back(candidate.config);
    }
  }

  // The strategy's choices, and the winner that this search is to replace.
  std::vector<Config> first_round(const std::optional<db::Winner>& incumbent) {
    Round round = open_round(0, quota_after(0, width_));
    enter(round, proposals(0));
    const std::optional<Config> previous = incumbent ? known_config(incumbent->config) : std::nullopt;
    if (previous && is_untried(*previous, round) &&
        problem_.cannot_implement(tuning_.target, *previous).empty()) {
      round.configs.push_back(*previous);
    }
    return round.configs;
  }

  // Fills the history up to the round's quota.
  bool follow_up(int number) {
    width_ = allowed_width();
    const size_t quota = quota_after(number, width_);
    if (history_.size() >= quota) return true;
    if (run_.closing()) return false;

    Round round = open_round(number, quota - history_.size());
    enter(round, proposals(number));
    return screen(round.configs);
  }

  // Appends the leader's kernel if the problem needs an anchor, and returns its time so far, or else 0.
  double add_anchor(std::vector<jit::CubinPtr>& cubins) {
    const std::vector<History::Entry> fastest_first = history_.fastest_first();
    if (fastest_first.empty() || !needs_anchor(problem_, tuning_.target.device)) return 0;
    const Compiled leader = compile({fastest_first[0].config}, &Run::closing);
    if (leader.cubins.empty()) return 0;
    cubins.push_back(leader.cubins[0]);
    return fastest_first[0].verdict.us;
  }

  // If the referee compiled its own kernels, all other problems would wait for it.
  std::unique_lock<std::mutex> take_gpu() {
    if (referees_kernels_.valid()) run_.await(referees_kernels_);
    return run_.take_gpu(assignment_.gpu);
  }

  // False if time ran out before all were screened.
  bool screen(const std::vector<Config>& round) {
    Compiled kernels = compile(round, &Run::closing);
    if (kernels.cubins.empty()) return kernels.complete;
    const double anchor_us = add_anchor(kernels.cubins);

    auto gpu = take_gpu();
    if (run_.stopped() || (run_.closing() && !history_.fastest_first().empty())) return false;
    const std::vector<Verdict> verdicts =
        assignment_.referee.screen(problem_, tuning_.target.objective, kernels.cubins);
    gpu.unlock();

    const double scale = anchor_us > 0 && verdicts.back().us > 0 ? anchor_us / verdicts.back().us : 1;
    std::vector<History::Entry> entries;
    for (size_t i = 0; i < kernels.configs.size(); ++i) {
      entries.push_back({kernels.configs[i], verdicts.at(i)});
      entries.back().verdict.us *= scale;
    }
    record(entries);
    run_.advance(assignment_.index, round.size());
    return kernels.complete;
  }

  void choose_winner() {
    std::vector<std::vector<Config>> finals;
    for (const History::Entry& entry : history_.fastest_first()) {
      if (finals.empty() || finals.back().size() == kFinalists) finals.emplace_back();
      finals.back().push_back(entry.config);
    }
    for (const std::vector<Config>& finalists : finals) {
      if (judge(finalists) || run_.stopped()) return;
    }
    const Config general = problem_.general_config(tuning_.target.device);
    if ((!families().only && !history_.has(general) && keeps_constraints(general) && judge({general})) ||
        run_.stopped())
      return;

    const History::Entry& first = history_.entries().at(0);
    fail(Cause::kUnavailable, "all {} kernels were refused (--force tries them again); the first, {}, as {}",
         history_.size(), to_string(first.config), describe(first.verdict));
  }

  // Its family is not here, time ran out, or another process has just stored it. Its cubin then enters the
  // final, so that only a faster kernel replaces it.
  std::optional<db::Winner> untried_incumbent() const {
    std::optional<db::Winner> incumbent = tuning_.incumbent(problem_);
    if (!incumbent || has_changed_source(*incumbent)) return std::nullopt;
    const std::optional<Config> config = known_config(incumbent->config);
    return config && history_.has(*config) ? std::nullopt : incumbent;
  }

  // True if there is a winner.
  bool judge(const std::vector<Config>& configs) {
    Compiled finalists = compile(configs, &Run::stopped);
    if (finalists.cubins.empty()) return false;
    const std::optional<db::Winner> incumbent = untried_incumbent();
    if (incumbent) finalists.cubins.push_back(tuning_.database.cubin(*incumbent));

    auto gpu = take_gpu();
    if (run_.stopped()) return false;
    const referee::Judgement judgement =
        assignment_.referee.judge(problem_, tuning_.target.objective, finalists.cubins);
    gpu.unlock();

    std::vector<History::Entry> refusals;
    for (size_t i = 0; i < finalists.configs.size(); ++i) {
      const Verdict& verdict = judgement.verdicts.at(i);
      if (verdict.outcome != Outcome::kTimed) refusals.push_back({finalists.configs[i], verdict});
    }
    record(refusals);
    if (!judgement.winner) return false;
    const size_t place = *judgement.winner;
    if (place < finalists.configs.size()) {
      const Config& config = finalists.configs[place];
      store_winner(to_string(config), config.family->headers->hash, *finalists.cubins[place],
                   judgement.comparison);
      const auto prediction = std::ranges::find(predictions_, config, &Candidate::config);
      if (prediction != predictions_.end()) report_.predicted_us = prediction->predicted_us;
    } else {
      store_winner(incumbent->config, incumbent->source_hash, *finalists.cubins[place], judgement.comparison);
    }
    return true;
  }

  void store_winner(const std::string& config, const std::string& source_hash, const jit::Cubin& cubin,
                    const Comparison& comparison) {
    const db::Winner winner{.key = key_,
                            .config = config,
                            .source_hash = source_hash,
                            .cubin_hash = cubin.hash,
                            .comparison = comparison,
                            .provenance = tuning_.provenance(problem_),
                            .candidates = tuning_.is_thorough() ? width_ : 0};
    tuning_.database.set_winner(winner, cubin);
    report_ = winner_report(report_.entry, winner, Status::kMeasured);
  }

  // Those that do not compile are recorded as unfit.
  Compiled compile(const std::vector<Config>& configs, bool (Run::*until)() const) {
    const auto pending = mapped(configs, [&](const Config& config) { return run_.submit(program(config)); });

    Compiled compiled;
    std::vector<History::Entry> unfit;
    for (size_t i = 0; i < configs.size(); ++i) {
      try {
        if (jit::CubinPtr cubin = run_.await(pending[i], until)) {
          compiled.configs.push_back(configs[i]);
          compiled.cubins.push_back(std::move(cubin));
        } else {
          compiled.complete = false;
        }
      } catch (const Error& error) {
        if (error.cause() != Cause::kCompile) throw;
        unfit.push_back({configs[i], {.outcome = Outcome::kUnfit, .reason = error.what()}});
      }
    }
    record(unfit);
    return compiled;
  }

  void record(const std::vector<History::Entry>& entries) {
    std::vector<db::Measurement> batch;
    for (const auto& [config, verdict] : entries) {
      history_.record(config, verdict);
      batch.push_back({to_string(config), config.family->headers->hash, verdict});
    }
    tuning_.database.add_measurements(key_, tuning_.provenance(problem_), batch);
  }

  jit::Program program(const Config& config) const { return problem_.program(tuning_.target.device, config); }

  const Tuning& tuning_;
  Run& run_;
  const Assignment assignment_;
  Report& report_;
  const Problem& problem_;
  const db::Key key_;
  int width_ = 0;  // How many candidates it may try, as last decided.
  PendingCubin referees_kernels_;
  History history_;
  std::vector<Candidate> predictions_;
};

const gpu::Device& common_device(std::span<referee::Referee* const> referees) {
  const gpu::Device& first = referees[0]->device();
  for (const referee::Referee* other : referees) {
    if (other->device().name == first.name) continue;
    fail(Cause::kBadInput, "the GPUs are of two models, {} and {}; tune on each model apart", first.name,
         other->device().name);
  }
  return first;
}

// Reports the best ranked config that compiles.
void predict_one(const TuneOptions& options, const Target& target, size_t count, Run& run, Report& report) {
  const Problem& problem = *report.entry.problem;
  require_room(problem, target.device);
  const std::vector<Candidate> ranked =
      first_guesses(options.strategy, options.families, problem, target, count);
  if (!can_be_constrained(problem, target.objective)) throw Error(Cause::kBadInput, kUnconstrainable);
  const auto pending = mapped(
      ranked, [&](const Candidate& each) { return run.submit(problem.program(target.device, each.config)); });

  for (size_t i = 0; i < ranked.size(); ++i) {
    Report outcome{.entry = report.entry,
                   .choice = Choice::kFirstChoice,
                   .config = to_string(ranked[i].config),
                   .predicted_us = ranked[i].predicted_us};
    attempt(outcome, [&] {
      if (run.await(pending[i])) outcome.status = Status::kPredicted;
    });
    if (outcome.status == Status::kNotReached) return;
    if (report.status != Status::kPredicted) report = outcome;
  }
}

}  // namespace

std::vector<Report> tune(const std::vector<sources::Entry>& entries, const TuneOptions& options,
                         referee::Referee& referee, db::Database& database, const Host& host) {
  return tune(entries, options, std::array{&referee}, database, host);
}

std::vector<Report> tune(const std::vector<sources::Entry>& entries, const TuneOptions& options,
                         std::span<referee::Referee* const> referees, db::Database& database,
                         const Host& host) {
  const Tuning tuning{.options = options,
                      .target = {common_device(referees), options.objective},
                      .versions = referees[0]->versions(),
                      .database = database};

  // Settled problems stay out of the run, where they would distort its pace.
  std::vector<Report> reports;
  std::vector<sources::Entry> open;
  std::vector<size_t> report_of;
  std::vector<double> gains;
  for (const sources::Entry& entry : entries) {
    const std::optional<db::Winner> winner = tuning.incumbent(*entry.problem);
    if (tuning.settles(*entry.problem, winner, options.candidates)) {
      reports.push_back(winner_report(entry, *winner, Status::kStored));
      continue;
    }
    open.push_back(entry);
    report_of.push_back(reports.size());
    reports.push_back({.entry = entry});
    if (options.budget || options.total_candidates > 0) gains.push_back(tuning.gain(entry, winner));
  }
  const std::vector<int> widths = options.total_candidates > 0
                                      ? allot(gains, options.total_candidates, options.candidates)
                                      : std::vector<int>(open.size(), options.candidates);

  Run run(host, open, tuning.target.device, options.candidates, options.budget, gains);
  run.for_each(referees.size(), [&](size_t index, size_t gpu) {
    Report& report = reports[report_of[index]];
    if (widths[index] == 0) return;
    attempt(report, [&] { Search(tuning, run, {index, gpu, *referees[gpu], widths[index]}, report).run(); });
  });
  return reports;
}

std::vector<Report> predict(const std::vector<sources::Entry>& entries, const TuneOptions& options,
                            const gpu::Device& device, const Host& host) {
  const Target target{device, options.objective};
  const size_t count = std::min(kCompiledWithoutGpu, static_cast<size_t>(options.candidates));
  std::vector<Report> reports = mapped(entries, [](const sources::Entry& entry) { return Report{entry}; });

  Run run(host, entries, device, 0, options.budget);
  run.for_each([&](size_t index) {
    attempt(reports[index], [&] { predict_one(options, target, count, run, reports[index]); });
  });
  return reports;
}

}  // namespace tilehound::search
