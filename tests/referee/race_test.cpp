#include "referee/race.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <random>

#include "ops/gemm/problem.hpp"
#include "referee/session.hpp"
#include "referee/statistics.hpp"

namespace tilehound::referee {
namespace {

// Contenders of known speed, with normal noise, on a GPU that slows down by `drift` with each batch.
class SimulatedStopwatch final : public Stopwatch {
 public:
  SimulatedStopwatch(std::vector<double> true_us, double noise, unsigned seed = 1, double drift = 1)
      : true_us_(std::move(true_us)),
        samples_(true_us_.size()),
        noise_(noise),
        drift_(drift),
        random_(seed) {}

  size_t contenders() const override { return true_us_.size(); }
  std::vector<double> samples(size_t contender) const override { return samples_[contender]; }
  double spent_us() const override { return spent_us_; }

  void sample(const std::vector<size_t>& entrants, int rounds) override {
    for (const size_t i : entrants) {
      for (int round = 0; round < rounds; ++round) {
        samples_[i].push_back(true_us_[i] * slowdown_ * (1 + noise_ * normal_(random_)));
        spent_us_ += samples_[i].back();
      }
    }
    slowdown_ *= drift_;
  }

 private:
  std::vector<double> true_us_;
  std::vector<std::vector<double>> samples_;
  double noise_;
  double drift_;
  double slowdown_ = 1;
  double spent_us_ = 0;
  std::mt19937 random_;
  std::normal_distribution<double> normal_;
};

size_t fastest(const std::vector<RaceTime>& times) {
  return std::ranges::min_element(times, {}, &RaceTime::us) - times.begin();
}

TEST(Statistics, MedianIgnoresOrderAndOutliers) {
  EXPECT_EQ(median({7}), 7);
  EXPECT_EQ(median({900, 2, 1}), 2);
  EXPECT_EQ(median({4, 1, 900, 2}), 3);
}

TEST(Statistics, RelativeErrorPredictsTheSpreadOfMedians) {
  std::mt19937 random(2);
  std::normal_distribution<double> normal(50, 1);
  double squares = 0;
  double predicted = 0;
  constexpr int kRepeats = 2000;
  for (int repeat = 0; repeat < kRepeats; ++repeat) {
    std::vector<double> samples(25);
    for (double& sample : samples) sample = normal(random);
    squares += std::pow(median(samples) / 50 - 1, 2);
    predicted += relative_error(samples);
  }
  EXPECT_NEAR(predicted / kRepeats / std::sqrt(squares / kRepeats), 1, 0.1);
}

TEST(Statistics, BalancedOrderGivesEveryoneEveryPlaceAndPredecessor) {
  for (size_t count = 1; count <= 9; ++count) {
    std::map<std::pair<size_t, size_t>, int> places;
    std::map<std::pair<size_t, size_t>, int> neighbours;
    for (size_t round = 3; round < 3 + 2 * count; ++round) {
      const std::vector<size_t> order = balanced_order(count, round);
      for (size_t place = 0; place < count; ++place) {
        ++places[{order[place], place}];
        if (place > 0) ++neighbours[{order[place - 1], order[place]}];
      }
    }
    EXPECT_EQ(places.size(), count * count);
    EXPECT_EQ(neighbours.size(), count * (count - 1));
    for (const auto& [pair, times] : places) EXPECT_EQ(times, 2) << count;
    for (const auto& [pair, times] : neighbours) EXPECT_EQ(times, 2) << count;
  }
}

TEST(Race, ClearLosersGetOneSampleAndCloseOnesMore) {
  SimulatedStopwatch stopwatch({20, 10.2, 10, 13}, 0);
  const std::vector<RaceTime> times = race(stopwatch, screening_heats(Mode::kMixed), 0);
  EXPECT_EQ(stopwatch.samples(0).size(), 1U);
  EXPECT_EQ(stopwatch.samples(1).size(), 3U);
  EXPECT_EQ(stopwatch.samples(2).size(), 3U);
  EXPECT_EQ(stopwatch.samples(3).size(), 1U);
  EXPECT_DOUBLE_EQ(times[0].us, 20);
  EXPECT_DOUBLE_EQ(times[2].us, 10);
}

TEST(Race, FindsALeadOfTwoPercentThroughNoiseOfOne) {
  int found = 0;
  for (unsigned seed = 0; seed < 200; ++seed) {
    SimulatedStopwatch stopwatch({102, 103, 100, 102.5, 110, 140}, 0.01, seed);
    found += fastest(race(stopwatch, final_heats(Mode::kOffline), 0)) == 2 ? 1 : 0;
  }
  EXPECT_GE(found, 190);
}

TEST(Race, AnEarlyLoserDoesNotWinBecauseTheGpuSlowedDown) {
  SimulatedStopwatch stopwatch({11, 10, 10.1}, 0, 1, /*drift=*/1.3);
  EXPECT_EQ(fastest(race(stopwatch, screening_heats(Mode::kOffline), 0)), 1U);
}

TEST(Race, AnImpossibleTimeKnocksNobodyOut) {
  SimulatedStopwatch stopwatch({1, 10, 10.1}, 0);
  const std::vector<RaceTime> times = race(stopwatch, screening_heats(Mode::kOffline), /*floor_us=*/5);
  EXPECT_FALSE(times[0].possible);
  EXPECT_TRUE(times[1].possible);
  EXPECT_DOUBLE_EQ(times[1].us, 10);
  EXPECT_EQ(stopwatch.samples(2).size(), 3U);
}

TEST(Comparing, NoiseBuysMoreRoundsUntilTheBudgetIsSpent) {
  const Precision precision{.min_rounds = 5, .max_rounds = 15, .error = 0.005, .budget_us = 1000};
  const auto rounds = [&](double us, double noise) {
    SimulatedStopwatch stopwatch({us, 2 * us, us}, noise);
    sample_evenly(stopwatch, precision);
    EXPECT_EQ(stopwatch.samples(0).size(), stopwatch.samples(1).size());
    return stopwatch.samples(0).size();
  };
  EXPECT_EQ(rounds(1, 0.001), 5U);
  EXPECT_EQ(rounds(1, 0.1), 15U);
  EXPECT_EQ(rounds(100, 0.1), 5U);
}

TEST(Limits, SmallProblemsGetManyCallsAndLargeOnesOne) {
  const Target target{gpu::named_device("h100"), {Mode::kOffline}};
  const ProblemPtr small = gemm::make_problem({64, 64, 64});
  EXPECT_EQ(calls_per_sample(*small, target, kFullSample), 32);
  EXPECT_EQ(calls_per_sample(*small, target, kShortSample), 16);
  EXPECT_EQ(calls_per_sample(*gemm::make_problem({8192, 8192, 8192}), target, kFullSample), 1);
  EXPECT_EQ(calls_per_sample(*small, {target.device, {Mode::kServer}}, kFullSample), 1);
}

TEST(Limits, TheLeastTimeAllowsForOutputLeftInL2) {
  const gpu::Device device{.l2_bytes = 50'000'000, .peak_flops = 1e15, .peak_bandwidth = 1e12};
  const ProblemPtr wide = gemm::make_problem({5000, 5000, 1});  // Writes 50 MB.
  EXPECT_LT(least_possible_us(*wide, device, 1), 0.1);
  EXPECT_NEAR(least_possible_us(*wide, device, 10), 45 * 0.9, 45 * 0.1);
  EXPECT_NEAR(least_possible_us(*gemm::make_problem({10'000, 10'000, 10'000}), device, 1), 1800, 200);
}

TEST(Limits, HeldOutTokenCountsLieInTheUpperHalf) {
  EXPECT_EQ(held_out_tokens(128), (std::vector<int64_t>{65, 127, 72, 120}));
  EXPECT_TRUE(held_out_tokens(1).empty());
  EXPECT_TRUE(held_out_tokens(2).empty());
  for (int64_t tokens = 3; tokens < 300; ++tokens) {
    EXPECT_FALSE(held_out_tokens(tokens).empty());
    for (const int64_t count : held_out_tokens(tokens)) EXPECT_TRUE(2 * count > tokens && count < tokens);
  }
}

}  // namespace
}  // namespace tilehound::referee
