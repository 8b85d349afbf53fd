// The parts of the search that are pure functions: the choice of neighbours, the pace and the summary.
#include "search/history.hpp"
#include "toy.hpp"

namespace tilehound::search {
namespace {

// The neighbours of (3, 3), in order: (4,4) (4,3) (4,2) (3,4) (3,2) (2,4) (2,3) (2,2).
class Neighbours : public ToyTest {
 protected:
  Neighbours() { history.record(toy(3, 3), {Outcome::kTimed, 10}); }

  std::vector<std::string> choose(size_t count, const std::set<std::string>& compiled = {}) {
    const auto is_compiled = [&](const Config& config) { return compiled.contains(to_string(config)); };
    std::vector<std::string> chosen;
    for (const Candidate& candidate :
         untried_neighbours(*toy_entry("a").problem, {referee.device()}, history, is_compiled)) {
      chosen.push_back(to_string(candidate.config));
    }
    chosen.resize(count);
    return chosen;
  }

  History history;
};

TEST_F(Neighbours, AreTheMostPromisingThatHaveNoVerdict) {
  history.record(toy(4, 3), {Outcome::kFault});
  EXPECT_EQ(choose(2), (std::vector{toy_text(4, 4), toy_text(4, 2)}));
}

TEST_F(Neighbours, ACompiledOneOvertakesOnlyThoseOfAboutEqualPromise) {
  EXPECT_EQ(choose(1, {toy_text(3, 4)}), std::vector{toy_text(3, 4)});
  EXPECT_EQ(choose(1, {toy_text(2, 2)}), std::vector{toy_text(4, 4)});
}

TEST_F(Neighbours, ARunnerUpCountsOnlyIfItIsClose) {
  history.record(toy(0, 6), {Outcome::kTimed, 15});
  EXPECT_EQ(choose(3), (std::vector{toy_text(4, 4), toy_text(4, 3), toy_text(4, 2)}));
  history.record(toy(0, 6), {Outcome::kTimed, 10.5});
  EXPECT_EQ(choose(3), (std::vector{toy_text(4, 4), toy_text(4, 3), toy_text(1, 7)}));
}

TEST(Pace, TimeLeftWeighsProblemsByTheirCost) {
  Pace pace({1, 3}, 32, std::nullopt);
  EXPECT_FALSE(pace.time_left(Seconds{5}));
  pace.advance(0, 32);
  pace.finish(0);
  EXPECT_EQ(pace.time_left(Seconds{10}), Seconds{30});
  EXPECT_EQ(pace.width(Seconds{1e6}), 32);
}

TEST(Pace, WidthIsWhatTheRestOfTheBudgetPaysFor) {
  // 48 steps took 48 s. That leaves 56 steps for two problems, of which judging takes 32.
  Pace pace({1, 1, 1}, 32, Seconds{104.5});
  pace.advance(0, 32);
  pace.finish(0);
  EXPECT_EQ(pace.width(Seconds{48}), 12);
  EXPECT_EQ(pace.width(Seconds{25}), 32);
  EXPECT_EQ(pace.width(Seconds{200}), Pace::kNarrowest);
  EXPECT_EQ(pace.time_left(Seconds{48}), Seconds{56.5});
}

TEST(Summary, CountsAGainInsideTheNoiseAsATie) {
  const auto report = [](double us, double noise) {
    return Report{.comparison = {.us = us, .noise = noise, .baselines = {{"slow", 99}, {"best", 10}}}};
  };
  const std::vector<Report> reports{
      report(1.25, 0.01), report(20, 0.02), report(8, 0.3), report(12.5, 0.04), {}};
  const Summary summary = summarize(reports);
  EXPECT_EQ(summary.compared, 4);
  EXPECT_EQ(summary.won, 1);
  EXPECT_EQ(summary.tied, 1);
  EXPECT_EQ(summary.lost, (std::vector{&reports[1], &reports[3]}));
  EXPECT_EQ(summary.worst, &reports[1]);
  EXPECT_NEAR(summary.speedup, 1.41421, 1e-5);  // The fourth root of 8 × 0.5 × 1.25 × 0.8.
  EXPECT_DOUBLE_EQ(summary.median_noise, 0.03);
}

}  // namespace
}  // namespace tilehound::search
