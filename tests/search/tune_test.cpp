#include <sys/resource.h>

#include <algorithm>
#include <csignal>
#include <random>

#include "support/errors.hpp"
#include "toy.hpp"

namespace tilehound::search {
namespace {

using Tune = ToyTest;

bool has_repeats(std::vector<std::string> kernels) {
  std::ranges::sort(kernels);
  return std::ranges::adjacent_find(kernels) != kernels.end();
}

std::vector<sources::Entry> numbered_entries(int count) {
  std::vector<sources::Entry> entries;
  for (int i = 0; i < count; ++i) entries.push_back(toy_entry(std::to_string(i), i + 1));
  return entries;
}

TEST_F(Tune, WalksFromTheRankingToAKernelThatTheModelMissed) {
  options.command = "tilehound tune a";
  const Report report = tune_one();

  ASSERT_EQ(referee.screens.size(), 3);
  EXPECT_EQ(referee.screens[0].kernels.size(), 16);
  EXPECT_EQ(std::ranges::count(referee.screens[0].kernels, toy_text(4, 3)), 0);
  EXPECT_EQ(referee.screened().size(), 32);
  EXPECT_EQ(stored_outcomes().size(), 32);
  ASSERT_EQ(referee.judgings.size(), 1);
  EXPECT_EQ(referee.judgings[0].kernels.size(), 3);

  EXPECT_EQ(report.status, Status::kMeasured);
  EXPECT_EQ(report.config, toy_text(4, 3));
  EXPECT_DOUBLE_EQ(report.predicted_us, 27.04);
  const db::Winner winner = database.winner(key()).value();
  EXPECT_EQ(winner.config, toy_text(4, 3));
  EXPECT_EQ(database.cubin(winner)->image, toy_text(4, 3));
  EXPECT_EQ(winner.comparison.us, 10);
  EXPECT_EQ(winner.candidates, 32);
  EXPECT_EQ(winner.provenance.command, "tilehound tune a");
}

TEST_F(Tune, ALuckyScreeningPicksNeitherTheWinnerNorItsTime) {
  referee.during_call = [&] {
    if (referee.screens.size() == 3) referee.fastest = toy(3, 3);  // It was second while they were screened.
  };
  EXPECT_EQ(tune_one().config, toy_text(3, 3));
  EXPECT_EQ(database.winner(key()).value().comparison.us, 10) << "it was screened at 11";
}

TEST_F(Tune, ConstraintsHaveTheirOwnWinnerAndNoGeneralConfigThatBreaksThem) {
  tune_one();
  options.objective.constraints.sms = 8;
  options.candidates = 1;
  referee.wrong = {toy_text(0, 0)};
  EXPECT_EQ(tune_one().status, Status::kFailed);
  EXPECT_FALSE(database.winner(key()));
}

TEST_F(Tune, ScreensAsManyAsAskedForOrAllThatThereAre) {
  for (const int candidates : {1, 2, 3, 5, 31, 56, 100}) {
    options.candidates = candidates;
    EXPECT_EQ(run_tune({toy_entry(std::to_string(candidates))})[0].status, Status::kMeasured);
    EXPECT_EQ(referee.screened().size(), std::min(candidates, 56));
    EXPECT_FALSE(has_repeats(referee.screened()));
  }
}

TEST_F(Tune, PassesOverWrongFinalistsAndStoresWhy) {
  referee.fastest = toy(0, 0);
  referee.wrong = {toy_text(0, 0), toy_text(1, 0), toy_text(0, 1), toy_text(2, 0)};
  EXPECT_EQ(tune_one().config, toy_text(1, 1));
  EXPECT_EQ(referee.judgings.size(), 2);
  for (const std::string& config : referee.wrong) EXPECT_EQ(stored_outcomes().at(config), Outcome::kWrong);

  options.candidates = 40;
  EXPECT_EQ(tune_one().config, toy_text(1, 1));
  EXPECT_EQ(referee.judgings.size(), 1) << "a refused kernel must not be a finalist again";
}

TEST_F(Tune, AFaultOrACompileErrorCostsOneCandidate) {
  referee.fastest = toy(0, 0);
  referee.faulting = {toy_text(0, 0)};
  uncompilable = {toy_text(1, 0)};
  EXPECT_EQ(tune_one().config, toy_text(0, 1));
  EXPECT_EQ(stored_outcomes().at(toy_text(0, 0)), Outcome::kFault);
  EXPECT_EQ(stored_outcomes().at(toy_text(1, 0)), Outcome::kUnfit);
}

TEST_F(Tune, FallsBackToTheGeneralConfig) {
  options.candidates = 2;
  referee.wrong = {toy_text(0, 0), toy_text(1, 1)};
  EXPECT_EQ(tune_one().config, toy_text(7, 7));
}

TEST_F(Tune, StoresNoWinnerIfEveryKernelIsRefused) {
  options.candidates = 1;
  referee.wrong = {toy_text(0, 0), toy_text(7, 7)};
  const Report report = tune_one();
  EXPECT_EQ(report.status, Status::kFailed);
  EXPECT_NE(report.reason.find("row 3 differs"), std::string::npos) << report.reason;
  EXPECT_FALSE(database.winner(key()));

  referee.wrong.clear();
  options.force = true;
  EXPECT_EQ(tune_one().config, toy_text(0, 0));
}

TEST_F(Tune, SkipsAProblemThatASearchAsWideHasSettled) {
  tune_one();
  for (const int candidates : {32, 8}) {
    options.candidates = candidates;
    const Report report = tune_one();
    EXPECT_EQ(report.status, Status::kStored);
    EXPECT_EQ(report.comparison.us, 10);
    EXPECT_TRUE(referee.screens.empty() && referee.judgings.empty());
  }
}

TEST_F(Tune, AWiderSearchMeasuresOnlyWhatIsNew) {
  options.candidates = 8;
  tune_one();
  options.candidates = 32;
  EXPECT_EQ(tune_one().config, toy_text(4, 3));
  EXPECT_EQ(referee.screened().size(), 24);
  EXPECT_EQ(stored_outcomes().size(), 32);
}

TEST_F(Tune, ResumesAfterAnInterruptAtAnyPointAndMeasuresNothingTwice) {
  for (size_t screens = 0; screens <= 3; ++screens) {
    const sources::Entry entry = toy_entry(std::to_string(screens));
    host.interrupted = [&] { return referee.screens.size() >= screens; };
    EXPECT_EQ(run_tune({entry})[0].status, Status::kNotReached);
    std::vector<std::string> screened = referee.screened();
    EXPECT_EQ(database.measurements(key(entry.problem->text()), referee.software).size(), screened.size());

    host.interrupted = [] { return false; };
    EXPECT_EQ(run_tune({entry})[0].config, toy_text(4, 3));
    std::ranges::copy(referee.screened(), std::back_inserter(screened));
    EXPECT_EQ(screened.size(), 32);
    EXPECT_FALSE(has_repeats(screened));
  }
}

TEST_F(Tune, MeasuresAgainAfterAnythingChanges) {
  const std::function<void()> changes[] = {
      [&] { referee.software.driver = "driver 2"; },    [&] { referee.software.compiler = "compiler 2"; },
      [&] { referee.software.vendor = "vendor 2"; },    [] { load_toy_family("// the second version"); },
      [&] { options.objective.mode = Mode::kOffline; }, [&] { options.force = true; }};
  tune_one();
  for (const auto& change : changes) {
    change();
    EXPECT_EQ(tune_one().status, Status::kMeasured);
    EXPECT_EQ(referee.screened().size(), 32);
  }
}

TEST_F(Tune, ANarrowSearchMustBeatTheWinnerThatItReplaces) {
  tune_one();
  options.force = true;
  options.candidates = 1;
  EXPECT_EQ(tune_one().config, toy_text(4, 3));
}

TEST_F(Tune, AWinnerWhoseFamilyIsAbsentIsReplacedOnlyByAFasterKernel) {
  const jit::CubinPtr cubin = jit::make_cubin(toy_text(7, 7));
  database.set_winner({key(), "absent:side=8", "its source", cubin->hash, {.us = 10}}, *cubin);
  referee.fastest = toy(7, 7);
  EXPECT_EQ(tune_one().config, "absent:side=8");
  EXPECT_EQ(database.winner(key()).value().source_hash, "its source");
  EXPECT_EQ(tune_one().status, Status::kStored);

  referee.fastest = toy(4, 3);
  options.force = true;
  EXPECT_EQ(tune_one().config, toy_text(4, 3));
}

TEST_F(Tune, AWinnerFromAnotherVersionOfItsSourceIsReplacedEvenByASlowerKernel) {
  tune_one();
  db::Winner old = database.winner(key()).value();
  const std::string source_hash = std::exchange(old.source_hash, "an earlier version");
  const jit::CubinPtr faulty = jit::make_cubin(toy_text(7, 7));
  old.cubin_hash = faulty->hash;
  old.comparison.us = 1;
  database.set_winner(old, *faulty);
  referee.fastest = toy(7, 7);

  EXPECT_EQ(tune_one().status, Status::kMeasured);
  const db::Winner winner = database.winner(key()).value();
  EXPECT_EQ(winner.source_hash, source_hash);
  EXPECT_GT(winner.comparison.us, 10);
  EXPECT_EQ(database.cubin(winner)->image, winner.config);
  EXPECT_THROW(database.cubin(old), Error) << "the old cubin is gone";
}

TEST_F(Tune, ProblemsThatAreTooLargeLeaveTheOthersAlone) {
  referee.too_large = {"b"};
  const auto reports = run_tune({toy_entry("a"), toy_entry("b"), toy_entry("c", 1, 1e15), toy_entry("d")});
  EXPECT_EQ(reports[0].status, Status::kMeasured);
  EXPECT_EQ(reports[1].reason, "it does not fit");
  EXPECT_NE(reports[2].reason.find("too large"), std::string::npos);
  EXPECT_EQ(reports[3].status, Status::kMeasured);
  EXPECT_EQ(database.winners().size(), 2);
}

TEST_F(Tune, AFullDiskStopsTheRun) {
  rlimit before{};
  getrlimit(RLIMIT_FSIZE, &before);
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  const rlimit none{0, before.rlim_max};
  setrlimit(RLIMIT_FSIZE, &none);
  const auto stopped = fails_with(Cause::kStorage, "toy.db", [&] { run_tune(numbered_entries(100)); });
  setrlimit(RLIMIT_FSIZE, &before);
  std::signal(SIGXFSZ, handler);
  EXPECT_TRUE(stopped);
  EXPECT_LE(referee.screens.size(), 32);
}

TEST_F(Tune, TheGpuServesOtherProblemsWhileOneWaitsForTheCompiler) {
  // The first kernel asked for is ready only once the other problem has been judged.
  std::promise<jit::CubinPtr> slow;
  std::atomic<bool> asked = false;
  host.compile = [&, quick = host.compile](const jit::Program& program) {
    return asked.exchange(true) ? quick(program) : slow.get_future().share();
  };
  referee.during_call = [&, done = false]() mutable {
    if (!referee.judgings.empty() && !std::exchange(done, true))
      slow.set_value(jit::make_cubin(toy_text(0, 0)));
  };
  for (const Report& report : run_tune(numbered_entries(2))) EXPECT_EQ(report.status, Status::kMeasured);
}

TEST_F(Tune, ALongRunRationsNewKernelsButNotThoseThatAreCompiled) {
  options.candidates = 8;
  options.budget = Seconds{1};  // One problem at a time, in order.
  host.clock = [] { return Seconds{0}; };
  std::vector<sources::Entry> entries{toy_entry("first")};
  for (int i = 0; i < 40; ++i) entries.push_back(toy_entry("#" + std::to_string(i)));
  entries.push_back(toy_entry("last"));
  for (const Report& report : run_tune(entries)) EXPECT_EQ(report.status, Status::kMeasured);

  const auto tried = [&](const char* name) {
    return database.measurements(key(name), referee.software).size();
  };
  EXPECT_EQ(tried("#14"), 8);
  EXPECT_EQ(tried("#15"), 3) << "after 16 whole searches, one new kernel in each round";
  EXPECT_EQ(tried("last"), 8);

  host.is_cached = [](const jit::Program&) { return true; };
  options.force = true;
  run_tune(entries);
  EXPECT_GE(tried("#39"), 8) << "a kernel from an earlier run costs nothing";
}

TEST_F(Tune, TheWinnerIsAlwaysTheFastestRightKernelThatWasScreened) {
  std::mt19937 random(7);
  const auto any_toy = [&] { return toy(static_cast<int>(random() % 7), static_cast<int>(random() % 8)); };
  for (int i = 0; i < 40; ++i) {
    referee.fastest = any_toy();
    referee.wrong = referee.faulting = {};
    for (int j = 0; j < 12; ++j) (j % 2 == 0 ? referee.wrong : referee.faulting).insert(to_string(any_toy()));
    options.candidates = 13 + static_cast<int>(random() % 30);
    const std::string name = std::to_string(i);
    const Report report = run_tune({toy_entry(name)})[0];

    ASSERT_EQ(report.status, Status::kMeasured) << report.reason;
    EXPECT_FALSE(referee.wrong.contains(report.config) || referee.faulting.contains(report.config));
    for (const db::Measurement& stored : database.measurements(key(name), referee.software)) {
      if (stored.verdict.outcome != Outcome::kTimed || referee.wrong.contains(stored.config)) continue;
      EXPECT_LE(report.comparison.us, stored.verdict.us) << stored.config;
    }
  }
}

// The clock moves only while the referee works: 1/64 s a step, so 0.75 s for a search of 32.
class Budget : public ToyTest {
 protected:
  Budget() {
    host.clock = [this] { return Seconds{referee.steps / 64.0}; };
  }
};

TEST_F(Budget, TakesTheHeaviestFirstNarrowsAndListsTheRest) {
  options.budget = Seconds{1.875};
  const std::vector<Report> reports = run_tune(numbered_entries(20));
  EXPECT_EQ(referee.judgings.at(0).problem, "19");
  EXPECT_EQ(referee.judgings.at(1).problem, "18");
  EXPECT_EQ(database.winner(key("18"))->candidates, Pace::kNarrowest);
  EXPECT_EQ(reports[0].status, Status::kNotReached);
  EXPECT_LE(host.clock(), *options.budget + Seconds{0.25});

  options.budget.reset();
  EXPECT_EQ(run_tune({toy_entry("18")})[0].config, toy_text(4, 3))
      << "a narrowed search is not the last word";
}

TEST_F(Budget, NarrowsNothingWhenThereIsTime) {
  options.budget = Seconds{100};
  run_tune(numbered_entries(50));
  ASSERT_EQ(database.winners().size(), 50);
  for (const db::Winner& winner : database.winners()) EXPECT_EQ(winner.candidates, 32);
}

TEST_F(Budget, DoesNotWaitForASlowCompilerPastItsEnd) {
  std::promise<jit::CubinPtr> never;
  std::atomic<bool> late = false;
  options.budget = Seconds{100};
  host.clock = [&] { return Seconds{late ? 90 : 0}; };
  host.compile = [&, quick = host.compile](const jit::Program& program) {
    if (program.source != toy_text(0, 1)) return quick(program);
    late = true;
    return never.get_future().share();
  };
  EXPECT_EQ(tune_one().status, Status::kMeasured);
  EXPECT_EQ(database.winner(key())->candidates, 15);
}

TEST_F(Budget, ASearchThatIsCutShortMustStillBeatTheWinner) {
  tune_one();
  std::promise<jit::CubinPtr> never;
  std::atomic<bool> late = false;
  options.force = true;
  options.budget = Seconds{100};
  host.clock = [&] { return Seconds{late ? 90 : 0}; };
  host.compile = [&, quick = host.compile](const jit::Program& program) {
    if (program.source != toy_text(4, 3)) return quick(program);
    late = true;
    return never.get_future().share();
  };
  EXPECT_EQ(tune_one().config, toy_text(4, 3));
}

TEST_F(Tune, WithoutAGpuReportsTheBestRankedKernelThatCompiles) {
  uncompilable = {toy_text(0, 0)};
  const auto reports = predict({toy_entry("a"), toy_entry("b", 1, 1e15)}, options, referee.device(), host);
  EXPECT_EQ(reports[0].status, Status::kPredicted);
  EXPECT_EQ(reports[0].config, toy_text(0, 1));
  EXPECT_EQ(reports[0].predicted_us, 21);
  EXPECT_EQ(reports[1].status, Status::kFailed);

  options.candidates = 1;
  EXPECT_EQ(predict({toy_entry("a")}, options, referee.device(), host)[0].reason, "it spills");
}

}  // namespace
}  // namespace tilehound::search
