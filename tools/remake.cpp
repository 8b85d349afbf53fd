#include "remake.hpp"

#include <algorithm>
#include <set>

#include "base/error.hpp"
#include "base/files.hpp"
#include "ops/operation.hpp"
#include "policy/shipped.hpp"
#include "problems.hpp"
#include "scores.hpp"
#include "search/train.hpp"
#include "search/tune.hpp"
#include "stock.hpp"
#include "wide.hpp"

namespace tilehound::search {
namespace {

namespace fs = std::filesystem;

// The shares of the budget by which the stages end. What one leaves goes to the next.
constexpr double kPracticeEnds = 0.28;
constexpr double kStockEnds = 0.34;
constexpr double kTrainingEnds = 0.57;
constexpr double kHeldOutEnds = 0.81;
constexpr double kHeldOutStockEnds = 0.86;
constexpr double kTuningEnds = 0.97;
// Of the stage that ends at kHeldOutEnds. Racing for the winners takes the rest.
constexpr double kPolicysChoicesEnd = 0.3;

// More problems teach more than more configs of each.
constexpr size_t kRankedInPractice = 20;
constexpr size_t kRandomInPractice = 2;
constexpr int kLastPolicysInPractice = 6;
constexpr size_t kRankedForOneRandom = 4;

// One table for each subject.
class Recording {
 public:
  void open(const fs::path& path, const std::vector<ProblemPtr>& problems, bool has_stock,
            const gpu::Device& device) {
    Table& table = tables_[path] = open_table(path, problems, device);
    if (has_stock) std::ranges::copy(sheets_of(table), std::back_inserter(with_stock_));
  }

  const std::vector<Sheet*>& sheets_with_stock() const { return with_stock_; }

  std::vector<Sheet*> sheets() {
    std::vector<Sheet*> all;
    for (auto& [path, table] : tables_) std::ranges::copy(sheets_of(table), std::back_inserter(all));
    return all;
  }

  void save() const {
    for (const auto& [path, table] : tables_) write_table(path, table);
  }

 private:
  std::map<fs::path, Table> tables_;
  std::vector<Sheet*> with_stock_;
};

class Remaking {
 public:
  Remaking(const RemakeOptions& options, referee::Referee& referee, const Host& host)
      : options_(options), referee_(referee), host_(host) {
    if (gpu::find_named_device(device().name) == nullptr)
      fail(Cause::kBadInput, "{} is not among the GPUs that --gpu names; describe it in src/gpu first",
           device().name);
    layers_ = read_layers(options.data / "search/layers.txt");
    std::set<const Operation*> drawn;
    for (const auto& [name, practice, held_out, has_stock] :
         draw_subjects(options.data / "search/problems.txt", layers_)) {
      practice_.open(folder() / (name + ".practice.json.gz"), practice, has_stock, device());
      held_out_.open(folder() / (name + ".held-out.json.gz"), held_out, has_stock, device());
      for (const ProblemPtr& problem : practice) drawn.insert(&problem->operation());
    }
    for (const Operation* operation : operations()) {
      if (!drawn.contains(operation)) note(formatted("problems.txt has no practice for {}", operation->name));
    }
  }

  bool run() {
    // A policy strays beyond the cost model's best, and the next one learns most from where that led.
    const Strategy by_last_policy{Method::kPolicy,
                                  std::make_shared<policy::Policy>(policy::default_policy())};
    record("practice", practice_, kPracticeEnds,
           {.ranked = kRankedInPractice,
            .random = kRandomInPractice,
            .scored = {{by_last_policy, kLastPolicysInPractice}},
            .chooses_winners = false});
    record_stock(practice_, kStockEnds);
    if (host_.interrupted()) return false;

    // Training needs only a few cores, and no GPU.
    WideOptions wide{
        .ranked = options_.ranked, .random = options_.ranked / kRankedForOneRandom, .chooses_winners = false};
    auto training = std::async(std::launch::async, [this] { return train(); });
    record("held-out problems", held_out_, kTrainingEnds, wide);
    const auto policy = std::make_shared<policy::Policy>(training.get());
    const Strategy by_policy{Method::kPolicy, policy};
    wide.scored = {{by_policy, 1}, {by_policy, 8}, {Strategy{Method::kModel}, 1}};
    wide.chooses_winners = true;
    wide.choosing_from = kPolicysChoicesEnd;
    record("the policy's choices", held_out_, kHeldOutEnds, wide);
    record_stock(held_out_, kHeldOutStockEnds);

    const bool all_right = drop_networks_that_guess_wrong_kernels(*policy);
    if (host_.interrupted()) return false;
    // The accuracies of the policy before must not outlive it.
    write_file_atomically(options_.data / "shipped/accuracy.json", to_json(policy->accuracies));
    write_file_atomically(options_.data / "shipped/policy.json", to_json(*policy));
    auto scores = std::async(std::launch::async, [&] { return write_scores(options_.data, *policy); });
    const bool all_tuned = tune_layers(by_policy);
    note("the scores are\n" + scores.get());
    return all_right && all_tuned && !host_.interrupted();
  }

 private:
  const gpu::Device& device() const { return referee_.device(); }
  fs::path folder() const { return options_.data / "search" / fs::path(policy::table_name(device())).stem(); }
  Seconds elapsed() const { return host_.clock() - start_; }
  void note(const std::string& text) const {
    options_.note(formatted("{:.0f} s: {}", elapsed().count(), text));
  }

  // A stage whose time has gone still gets a little.
  Seconds time_until(double share) const {
    return std::max(options_.budget * share - elapsed(), options_.budget / 100);
  }

  void record(std::string_view what, Recording& recording, double end, WideOptions wide) {
    wide.budget = time_until(end);
    wide.save = [&] { recording.save(); };
    wide.warn = [this](const std::string& text) { note(text); };
    const std::vector<Sheet*> sheets = recording.sheets();
    const bool complete = search_widely(sheets, wide, referee_, host_);
    size_t times = 0;
    for (const Sheet* sheet : sheets) times += sheet->timings.size();
    note(formatted("{}: {} times of {} problems{}", what, times, sheets.size(),
                   complete ? "" : "; another run would add more"));
  }

  void record_stock(Recording& recording, double end) {
    const std::vector<Sheet*>& sheets = recording.sheets_with_stock();
    if (sheets.empty()) return;
    for (const std::string& fault : time_stock_kernels(sheets, time_until(end), referee_, host_)) note(fault);
    recording.save();
    note(formatted("{} of {} problems have the stock kernel's time",
                   std::ranges::count_if(sheets, [](const Sheet* sheet) { return sheet->stock_us > 0; }),
                   sheets.size()));
  }

  policy::Policy train() const {
    const Table table = read_practice(options_.data);
    policy::Policy policy;
    // Examples take a while to make, and the budget counts from then on.
    train_on_table(policy, table, {.passes = options_.passes, .budget = 0.9 * time_until(kTrainingEnds)},
                   host_);
    return policy;
  }

  // Screening checks nothing, and the runtime serves a first guess unchecked. A guess that is the cost
  // model's own is left to the kernels' tests.
  bool drop_networks_that_guess_wrong_kernels(policy::Policy& policy) {
    std::vector<std::tuple<const Problem*, Config, PendingCubin>> guesses;
    for (const Sheet* sheet : held_out_.sheets()) {
      if (sheet->best_us() == 0) continue;
      const Problem& problem = *sheet->problem;
      const Config guess = policy::Advisor(policy, problem, sheet->target).rank(1).at(0).config;
      if (guess != problem.rank(sheet->target, 1).at(0).config)
        guesses.emplace_back(&problem, guess, host_.compile(problem.program(device(), guess)));
    }
    bool all_right = true;
    for (const auto& [problem, guess, cubin] : guesses) {
      if (host_.interrupted()) break;
      try {
        const Verdict verdict = referee_.verify(*problem, cubin.get());
        if (verdict.outcome == Outcome::kTimed) continue;
        note(formatted("the network for {} is dropped: on {}, {} was refused as {}", guess.family->name,
                       problem->text(), to_string(guess), describe(verdict)));
        policy.networks.erase(guess.family->name);
        all_right = false;
      } catch (const Error& error) {  // The runtime passes over a config that does not compile.
        note(formatted("{} was not checked on {}: {}", to_string(guess), problem->text(), error.what()));
      }
    }
    note(formatted("{} first guesses differ from the cost model's, and went to the checks", guesses.size()));
    return all_right;
  }

  bool tune_layers(const Strategy& strategy) {
    if (layers_.empty()) return true;
    db::Database database(options_.database, db::Database::Access::kWrite);
    const TuneOptions tuning{
        .budget = time_until(kTuningEnds), .command = "study remake", .strategy = strategy};
    bool none_failed = true;
    std::vector<db::Winner> winners;
    for (const Report& report : tune(layers_, tuning, referee_, database, host_)) {
      const std::string problem = report.entry.problem->text();
      if (report.status == Status::kMeasured || report.status == Status::kStored)
        winners.push_back(database.winner({problem, device().name, to_string(tuning.objective)}).value());
      if (report.status != Status::kFailed) continue;
      note(formatted("{}: {}", problem, report.reason));
      none_failed = false;
    }
    note(formatted("{} of {} layers have a winner", ship_winners(options_.data / "shipped", winners),
                   layers_.size()));
    return none_failed;
  }

  const RemakeOptions& options_;
  referee::Referee& referee_;
  const Host& host_;
  const Seconds start_ = host_.clock();
  std::vector<sources::Entry> layers_;
  Recording practice_;
  Recording held_out_;
};

}  // namespace

bool remake(const RemakeOptions& options, referee::Referee& referee, const Host& host) {
  return Remaking(options, referee, host).run();
}

}  // namespace tilehound::search
