#include <algorithm>
#include <thread>

#include "support/errors.hpp"
#include "toy.hpp"

namespace tilehound::search {
namespace {

using Strategies = ToyTest;

std::set<std::string> distinct(const std::vector<std::string>& kernels) {
  return {kernels.begin(), kernels.end()};
}

TEST_F(Strategies, TheModelsTriesItsRankingAloneAndSettlesNothing) {
  options.strategy.method = Method::kModel;
  options.candidates = 10;
  EXPECT_EQ(tune_one().config, toy_text(0, 3));
  for (const std::string& kernel : referee.screened()) {
    const Config config = parse_config(kernel);
    EXPECT_LE(config.values[0] + config.values[1], 3);
  }
  EXPECT_EQ(referee.screened().size(), 10);

  options.strategy.method = Method::kRefine;
  EXPECT_EQ(tune_one().status, Status::kMeasured);
}

TEST_F(Strategies, ExhaustiveTriesAllThatThereAre) {
  options.strategy.method = Method::kExhaustive;
  options.candidates = 4096;
  referee.fastest = toy(6, 7);
  EXPECT_EQ(tune_one().config, toy_text(6, 7));
  EXPECT_EQ(referee.screened().size(), 56);
}

TEST_F(Strategies, RandomDrawsDistinctFeasibleConfigsByItsSeed) {
  options.strategy.method = Method::kRandom;
  options.candidates = 20;
  options.force = true;
  std::vector<std::vector<std::string>> draws;
  for (const unsigned seed : {1, 1, 2}) {
    options.strategy.seed = seed;
    run_tune({toy_entry(std::to_string(draws.size()))});
    draws.push_back(referee.screened());
    EXPECT_EQ(distinct(draws.back()).size(), 20);
    for (const std::string& kernel : draws.back())
      EXPECT_TRUE(!kernel.starts_with("toy:x=7") || kernel == toy_text(7, 7));
  }
  EXPECT_EQ(draws[0], draws[1]);
  EXPECT_NE(draws[0], draws[2]);
}

TEST_F(Strategies, ThePolicyRefinesWhereItWasNotTrained) {
  options.strategy.method = Method::kPolicy;
  EXPECT_EQ(tune_one().config, toy_text(4, 3));
}

TEST_F(Strategies, ABudgetInCandidatesGoesToTheProblemsWithMostToGain) {
  options.total_candidates = 22;
  run_tune({toy_entry("rare", 1), toy_entry("frequent", 100)});
  std::map<std::string, size_t> screened;
  for (const ToyReferee::Call& call : referee.screens) screened[call.problem] += call.kernels.size();
  EXPECT_EQ(screened, (std::map<std::string, size_t>{{"rare", 2}, {"frequent", 20}}));
}

TEST_F(Strategies, AFallingClockDoesNotHideALaterRoundsKernels) {
  referee.during_call = [&] { referee.slowdown *= 1.5; };
  EXPECT_EQ(run_tune({toy_entry("a", 1, 1e9)}).at(0).config, toy_text(4, 3));
  EXPECT_EQ(referee.screened().size(), 34) << "each later round times the leader again";
}

TEST_F(Strategies, SeveralGpusWorkAtOnceAndEachProblemStaysOnOne) {
  ToyReferee second;
  std::atomic<int> arrived = 0;
  std::atomic<bool> met = true;
  for (ToyReferee* each : {&referee, &second}) {
    each->during_call = [&, first_call = true]() mutable {
      if (!std::exchange(first_call, false)) return;
      ++arrived;
      for (int wait = 0; arrived < 2 && wait < 10'000; ++wait)
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
      met = met && arrived == 2;
    };
  }
  std::vector<sources::Entry> entries;
  for (int i = 0; i < 8; ++i) entries.push_back(toy_entry(std::to_string(i)));
  const std::vector<referee::Referee*> both{&referee, &second};
  for (const Report& report : tune(entries, options, both, database, host))
    EXPECT_EQ(report.config, toy_text(4, 3));

  EXPECT_TRUE(met);
  for (const ToyReferee::Call& call : referee.screens) {
    EXPECT_EQ(std::ranges::count(second.screens, call.problem, &ToyReferee::Call::problem), 0);
    EXPECT_EQ(std::ranges::count(second.judgings, call.problem, &ToyReferee::Call::problem), 0);
  }
}

}  // namespace
}  // namespace tilehound::search
