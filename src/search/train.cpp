#include "search/train.hpp"

#include <algorithm>
#include <cmath>

#include "base/error.hpp"
#include "ops/operation.hpp"
#include "policy/advisor.hpp"
#include "search/experience.hpp"

namespace tilehound::search {
namespace {

constexpr int kMilestones = 10;
constexpr double kRate = 3e-3;
constexpr int kUsualPassesOfTable = 100;
constexpr int kUsualPassesOnline = 2;
constexpr int kMeasuredGroup = 5;
constexpr size_t kProblemsInStep = 8;
// Measuring costs far more than learning, so each step online is followed by some on all that is known.
constexpr int kBufferSteps = 4;

// How far along a run is, from 0 to 1, by its steps or by its budget.
class Schedule {
 public:
  Schedule(const policy::Policy& policy, const TrainOptions& options, const Host& host, size_t steps)
      : policy_(policy), options_(options), host_(host), steps_(steps) {}

  double share() const {
    const double of_steps = static_cast<double>(taken_) / static_cast<double>(steps_);
    return std::min(1.0, options_.budget ? std::max(of_steps, elapsed() / *options_.budget) : of_steps);
  }

  // Falls to 0 along a half cosine.
  double rate() const { return kRate * (1 + std::cos(M_PI * share())) / 2; }

  // Reports any milestone that has been passed. False at the end.
  bool goes_on(size_t measurements) {
    const bool ended = share() == 1 || host_.interrupted();
    if (const int passed = static_cast<int>(share() * kMilestones); ended || passed > reported_) {
      options_.reached({policy_.steps, measurements, elapsed()});
      reported_ = passed;
    }
    return !ended;
  }

  void step() { ++taken_; }

 private:
  Seconds elapsed() const { return host_.clock() - start_; }

  const policy::Policy& policy_;
  const TrainOptions& options_;
  const Host& host_;
  const size_t steps_;
  const Seconds start_ = host_.clock();
  size_t taken_ = 0;
  int reported_ = -1;
};

std::mt19937 generator_for(const policy::Policy& policy, const TrainOptions& options) {
  std::seed_seq seeds{options.seed, static_cast<unsigned>(policy.steps)};
  return std::mt19937(seeds);
}

// A few times of another family would make a network that then speaks for all problems of their domain.
Table without_rare_families(Table table) {
  constexpr size_t kEnough = 500;
  constexpr size_t kLeastOneIn = 100;
  struct Counts {
    std::map<const Family*, size_t> by_family;
    size_t total = 0;
  };
  std::map<std::pair<const Operation*, std::string>, Counts> domains;
  const auto counts_of = [&](const Sheet& sheet) -> Counts& {
    return domains[{&sheet.problem->operation(), policy::domain_of(*sheet.problem, sheet.target)}];
  };
  for (const Sheet& sheet : table.sheets) {
    Counts& counts = counts_of(sheet);
    counts.total += sheet.timings.size();
    for (const Timing& timing : sheet.timings) ++counts.by_family[timing.config.family];
  }
  for (Sheet& sheet : table.sheets) {
    Counts& counts = counts_of(sheet);
    sheet.winner.reset();
    std::erase_if(sheet.timings, [&](const Timing& timing) {
      return counts.by_family[timing.config.family] < std::min(kEnough, counts.total / kLeastOneIn);
    });
  }
  return table;
}

class OnlineTraining {
 public:
  OnlineTraining(policy::Policy& policy, const std::vector<sources::Entry>& entries,
                 const TrainOptions& options, referee::Referee& referee, db::Database& database,
                 const Host& host)
      : policy_(policy),
        entries_(entries),
        options_(options),
        target_{referee.device(), options.reward.objective},
        referee_(referee),
        database_(database),
        host_(host) {}

  // One step's kernels compile while the previous step's are timed. The clipped ratio allows for that lag.
  void run() {
    const size_t passes = options_.passes > 0 ? options_.passes : kUsualPassesOnline;
    const size_t steps = (passes * entries_.size() + kProblemsInStep - 1) / kProblemsInStep;
    const bool until_budget = options_.budget && options_.passes == 0;
    Schedule schedule(policy_, options_, host_, until_budget ? SIZE_MAX : steps);
    for (Step next = draw(); schedule.goes_on(measurements_); schedule.step()) {
      Step step = std::exchange(next, draw());
      learn(step, schedule.rate());
    }
  }

 private:
  struct Step {
    size_t member = 0;  // They take turns to draw.
    std::vector<ProblemPtr> problems;
    std::vector<Example> examples;
    std::vector<Episode> episodes;
    std::vector<std::map<size_t, PendingCubin>> kernels;  // By action.
  };

  const sources::Entry& next_entry() {
    if (queue_.empty()) {
      for (const sources::Entry& entry : entries_) queue_.push_back(&entry);
      std::ranges::shuffle(queue_, random_);
    }
    const sources::Entry* entry = queue_.back();
    queue_.pop_back();
    return *entry;
  }

  // The choice among the cost model's best, and that among the neighbours of the policy's favourite.
  Example example_for(const Problem& problem) {
    policy::Advisor advisor(policy_, problem, target_);
    const std::vector<Candidate> ranked = advisor.reconsider(problem.rank(target_, policy::kMenuSize));
    const Config favourite = (random_() % 2 == 0 ? ranked.at(0) : advisor.polish(ranked.at(0))).config;
    std::vector<Config> nearby = mapped(problem.neighbours(target_, favourite), &Candidate::config);
    nearby.push_back(favourite);
    return make_example(problem, target_, {mapped(ranked, &Candidate::config), nearby});
  }

  Step draw() {
    Step step;
    for (size_t i = 0; i < kProblemsInStep; ++i) {
      const sources::Entry& entry = next_entry();
      step.problems.push_back(entry.problem);
      step.examples.push_back(example_for(*entry.problem));
      step.examples.back().weight = options_.reward.weight_of(entry);
    }
    prepare_inputs(policy_, step.examples, options_.members, random_);
    step.member = draws_++ % std::max<size_t>(policy_.members(), 1);
    for (size_t i = 0; i < step.examples.size(); ++i) {
      const Example& example = step.examples[i];
      std::map<size_t, PendingCubin>& kernels = step.kernels.emplace_back();
      for (const Group& group :
           step.episodes.emplace_back(rollout(policy_, step.member, example, kMeasuredGroup, random_))
               .groups) {
        for (const Draw& each : group.draws) {
          const size_t action = group.menu[each.choice];
          kernels[action] =
              host_.compile(step.problems[i]->program(target_.device, example.actions[action].config));
        }
      }
    }
    return step;
  }

  // False if the problem does not fit on the GPU.
  bool measure(const Problem& problem, const std::map<size_t, PendingCubin>& kernels, Example& example) {
    std::vector<Verdict> verdicts;
    try {
      verdicts = screen_pending(referee_, problem, target_.objective,
                                mapped(kernels, [](const auto& each) { return each.second; }));
    } catch (const Error& error) {
      if (error.cause() != Cause::kOutOfMemory) throw;
      return false;
    }

    std::vector<db::Measurement> batch;
    for (const auto& [place, kernel] : kernels) {
      const Verdict& verdict = verdicts[batch.size()];
      Action& action = example.actions[place];
      action.us = verdict.outcome == Outcome::kTimed ? verdict.us : 0;
      batch.push_back({to_string(action.config), action.config.family->headers->hash, verdict});
    }
    store(problem, std::move(batch));
    return true;
  }

  // Screening checks nothing, so it must not overwrite what a judge has found wrong.
  void store(const Problem& problem, std::vector<db::Measurement> batch) {
    measurements_ += batch.size();
    const db::Key key{problem.text(), target_.device.name, to_string(target_.objective)};
    const db::Provenance provenance{versions_for(problem, referee_.versions()), options_.command};
    for (const db::Measurement& stored : database_.measurements(key, provenance.versions)) {
      if (stored.verdict.outcome != Outcome::kWrong) continue;
      std::erase_if(batch, [&](const db::Measurement& each) {
        return each.config == stored.config && each.source_hash == stored.source_hash;
      });
    }
    database_.add_measurements(key, provenance, batch);
  }

  void learn(Step& step, double rate) {
    std::vector<Episode> scored;
    for (size_t i = 0; i < step.examples.size() && !host_.interrupted(); ++i) {
      if (!measure(*step.problems[i], step.kernels[i], step.examples[i])) continue;
      widen_ranges(policy_, step.examples[i]);
      score(scored.emplace_back(std::move(step.episodes[i])));
    }
    buffer_.learn(policy_, step.member, scored, rate);

    for (Example& example : step.examples) {
      for (Menu& menu : example.menus)
        std::erase_if(menu, [&](size_t action) { return !example.actions[action].us; });
      std::erase_if(example.menus, [](const Menu& menu) { return menu.size() < 2; });
      buffer_.add(std::move(example));
    }
    for (int i = 0; i < kBufferSteps; ++i) buffer_.train_step(policy_, rate, random_);
  }

  policy::Policy& policy_;
  const std::vector<sources::Entry>& entries_;
  const TrainOptions& options_;
  const Target target_;
  referee::Referee& referee_;
  db::Database& database_;
  const Host& host_;
  std::mt19937 random_ = generator_for(policy_, options_);
  std::vector<const sources::Entry*> queue_;
  Experience buffer_{options_.reward.aggregate};
  size_t draws_ = 0;
  size_t measurements_ = 0;
};

}  // namespace

void train_on_table(policy::Policy& policy, const Table& table, const TrainOptions& options,
                    const Host& host) {
  std::mt19937 random = generator_for(policy, options);
  std::vector<Example> examples;
  size_t measurements = 0;
  for (const Sheet& sheet : without_rare_families(table).sheets) {
    for (const auto make : {recorded_example, stock_example}) {
      Example example = make(sheet);
      example.weight = options.reward.weight_of({sheet.problem});
      if (example.menus.empty() || example.weight == 0) continue;
      measurements += example.actions.size();
      examples.push_back(std::move(example));
    }
  }
  if (examples.empty()) {
    fail(Cause::kBadInput, "no problem has two measured configs to learn from; run `tilehound tune` first");
  }
  policy.accuracies.clear();
  prepare_inputs(policy, examples, options.members, random);
  Experience buffer(options.reward.aggregate);
  for (Example& example : examples) {
    widen_ranges(policy, example);
    buffer.add(std::move(example));
  }

  const size_t passes = options.passes > 0 ? options.passes : kUsualPassesOfTable;
  Schedule schedule(policy, options, host,
                    (passes * buffer.size() + Experience::kBatchSize - 1) / Experience::kBatchSize);
  for (; schedule.goes_on(measurements); schedule.step()) buffer.train_step(policy, schedule.rate(), random);
}

void train_online(policy::Policy& policy, const std::vector<sources::Entry>& entries,
                  const TrainOptions& options, referee::Referee& referee, db::Database& database,
                  const Host& host) {
  std::vector<sources::Entry> usable = entries;
  std::erase_if(usable, [&](const sources::Entry& entry) {
    return options.reward.weight_of(entry) == 0 ||
           entry.problem->bytes() > static_cast<double>(referee.device().memory_bytes);
  });
  if (usable.empty()) fail(Cause::kBadInput, "no problem has a weight and fits on {}", referee.device().name);
  policy.accuracies.clear();
  OnlineTraining(policy, usable, options, referee, database, host).run();
}

Validator::Validator(const Table& table) {
  for (const Sheet& sheet : table.sheets) {
    if (sheet.best_us() == 0) continue;
    std::vector<Candidate> menu = sheet.problem->rank(sheet.target, policy::kMenuSize);
    std::erase_if(menu, [&](const Candidate& each) { return !sheet.has_time_of(each.config); });
    if (!menu.empty()) cases_.push_back({&sheet, std::move(menu)});
  }
}

// The table has neighbours only of fast configs. So only the favourite is polished: choosing among several
// polished ones would profit from that.
double Validator::first_guess(const policy::Policy& policy) const {
  double sum = 0;
  for (const Case& each : cases_) {
    const Sheet& sheet = *each.sheet;
    policy::Advisor advisor(policy, *sheet.problem, sheet.target);
    const auto is_timed = [&](const Config& config) { return sheet.has_time_of(config); };
    const Candidate guess = advisor.polish(advisor.reconsider(each.menu).front(), is_timed);
    sum += std::log(sheet.best_us() / sheet.find(guess.config)->truest_us());
  }
  return cases_.empty() ? 0 : std::exp(sum / static_cast<double>(cases_.size()));
}

std::vector<policy::Observation> observe_first_guesses(const policy::Policy& policy, const Table& table) {
  std::vector<policy::Observation> found;
  for (const Sheet& sheet : table.sheets) {
    if (sheet.best_us() == 0) continue;
    const auto is_timed = [&](const Config& config) { return sheet.has_time_of(config); };
    policy::Advisor advisor(policy, *sheet.problem, sheet.target);
    for (const Candidate& guess : advisor.rank(1, is_timed)) {
      found.push_back({sheet.problem.get(), &sheet.target, guess, sheet.find(guess.config)->truest_us(),
                       advisor.stock_us(), sheet.stock_us});
    }
  }
  return found;
}

}  // namespace tilehound::search
