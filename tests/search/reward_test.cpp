#include "search/reward.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>

#include "search/pace.hpp"
#include "support/errors.hpp"

namespace tilehound::search {
namespace {

constexpr const char* kFullReward = R"({
  "format": 1, "mode": "server", "gap_us": 100, "operands": "warm", "aggregate": "worst",
  "weights": [{"m": 1, "dtype": "f16", "weight": 10}, {"n": 64, "weight": 0}],
  "penalties": {"workspace_mib": 0.01, "kernels": 0.05, "error": 0.2},
  "limits": {"workspace_mib": 16, "kernels": 2, "error": 0.75, "sms": 100, "batch_invariant": true}})";

sources::Entry gemm_entry(const std::string& fields, int64_t calls = 1) {
  return {parse_problem("gemm:" + fields), calls};
}

TEST(Reward, AnEmptyOneIsTheDefaultObjective) {
  EXPECT_EQ(to_string(parse_reward("{}", "r").objective), "mixed");
}

TEST(Reward, EverySettingReachesTheKeyOfItsResultsOrItsStoredText) {
  const Reward reward = parse_reward(kFullReward, "r");
  const std::string key = to_string(reward.objective);
  EXPECT_EQ(
      key,
      "server:gap_us=100,sms=100,batch_invariant=1,warm=1,penalty_workspace_mib=0.01,limit_workspace_mib=16,"
      "penalty_kernels=0.05,limit_kernels=2,penalty_error=0.2,limit_error=0.75");
  EXPECT_EQ(parse_objective(key), reward.objective);

  const Reward again = parse_reward(to_json(reward), "r");
  EXPECT_EQ(again.objective, reward.objective);
  EXPECT_EQ(again.aggregate, Aggregate::kWorst);
  EXPECT_EQ(again.weight_of(gemm_entry("m=1,n=64,k=8", 3)), 30) << "the first weight that fits counts";
  EXPECT_EQ(again.weight_of(gemm_entry("m=1,n=64,k=8,dtype=bf16")), 0);
  EXPECT_EQ(again.weight_of(gemm_entry("m=2,n=8,k=8", 3)), 3);
  EXPECT_EQ(unused_weights(again, {gemm_entry("m=1,n=8,k=8")}),
            std::vector<std::string>{R"({"n":64,"weight":0.0})"});
}

TEST(Reward, PenaltiesAddUpAndLimitsRefuse) {
  const Objective objective = parse_reward(kFullReward, "r").objective;
  EXPECT_DOUBLE_EQ(penalty_factor(objective, {.workspace_mib = 0, .kernels = 1, .error = 0}), 1);
  EXPECT_DOUBLE_EQ(penalty_factor(objective, {.workspace_mib = 4, .kernels = 2, .error = 0.5}), 1.19);
  EXPECT_EQ(excess(objective, {16, 2, 0.75}), "");
  EXPECT_EQ(excess(objective, {17, 2, 0}), "its workspace_mib is 17, and the reward's limit is 16");
  EXPECT_EQ(excess({}, {1e9, 9, 9}), "");
}

TEST(Reward, AMistakeIsNamed) {
  const std::pair<std::string, const char*> cases[] = {
      {R"({"operand": "warm"})", "has no setting \"operand\""},
      {R"({"operands": "hot"})", "operands is \"hot\""},
      {R"({"format": 2})", "format is 2"},
      {R"({"mode": 3})", "mode is 3"},
      {R"({"gap_us": 3})", "needs the mode server"},
      {R"({"penalties": {"kernels": -1}})", "penalties.kernels is -1"},
      {R"({"penalties": {"sms": 1}})", "penalties has no setting"},
      {R"({"limits": {"kernels": 0}})", "limits.kernels is 0"},
      {R"({"limits": {"sms": 1.5}})", "limits.sms is 1.5"},
      {R"({"weights": [{"m": 1}]})", "with a weight"},
      {R"({"weights": [{"m": [1], "weight": 1}]})", "a weight's m"},
      {"[]", "expected an object"},
      {"{", "mine.json"},
      {std::string(100'000, '['), "nested"}};
  for (const auto& each : cases) {
    EXPECT_TRUE(fails_with(Cause::kBadInput, each.second, [&] { parse_reward(each.first, "mine.json"); }));
  }
}

TEST(Reward, ScoresTheWeightedTimeOrTheWorstProblem) {
  const auto report = [](const char* fields, double own, double baseline) {
    return Report{.entry = gemm_entry(fields),
                  .comparison = {.us = own, .baselines = {{"library", baseline}}}};
  };
  const std::vector<Report> reports{report("m=1,n=8,k=8", 1, 2), report("m=2,n=8,k=8", 10, 8),
                                    report("m=2,n=64,k=8", 9, 1)};
  Reward reward = parse_reward(kFullReward, "r");
  EXPECT_EQ(overall_speedup(reward, reports), 0.8);
  reward.aggregate = Aggregate::kMean;
  EXPECT_EQ(overall_speedup(reward, reports), 28.0 / 20);
  EXPECT_FALSE(overall_speedup(reward, {}));
}

TEST(Allotment, WidthsGoAsTheRootOfTheGain) {
  EXPECT_EQ(allot({100, 1, 4, 0}, 26, 32), (std::vector{20, 2, 4, 0}));
  EXPECT_EQ(allot({100, 1, 4}, 2, 32), (std::vector{1, 0, 1}));
  EXPECT_EQ(allot({100, 1}, 1'000'000'000'000, 8), (std::vector{8, 8}));
}

TEST(Allotment, SpendsTheBudgetExactlyAndNeverFavoursTheLesserGain) {
  std::mt19937 random(1);
  for (int round = 0; round < 100; ++round) {
    std::vector<double> gains(1 + random() % 20);
    for (double& gain : gains) gain = std::lognormal_distribution(0.0, 3.0)(random);
    std::ranges::sort(gains);
    const auto budget = static_cast<int>(1 + random() % (16 * gains.size()));
    const std::vector<int> widths = allot(gains, budget, 16);
    EXPECT_EQ(std::accumulate(widths.begin(), widths.end(), 0), budget);
    EXPECT_TRUE(std::ranges::is_sorted(widths));
  }
}

TEST(Allotment, ATimeBudgetNarrowsTheProblemsWithLeastToGainMost) {
  Pace pace({1, 1, 1}, 64, Seconds{3}, {1, 9, 1});
  pace.advance(0, 16);
  pace.finish(0);
  // 32 steps took a second, so 64 are left, of which judging takes 32.
  EXPECT_EQ(pace.width(Seconds{1}, 1), 24);
  EXPECT_EQ(pace.width(Seconds{1}, 2), 8);
}

}  // namespace
}  // namespace tilehound::search
