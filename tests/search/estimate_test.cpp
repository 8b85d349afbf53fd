#include "policy/estimate.hpp"

#include <gtest/gtest.h>

#include <cmath>

#include "base/format.hpp"
#include "search/train.hpp"
#include "simulation.hpp"

namespace tilehound::policy {
namespace {

// The first guesses of an empty policy, which are the cost model's, take 1.5 times as long as it says, times
// a factor whose logarithm is even from -0.1 to 0.1.
class Estimates : public ::testing::Test {
 protected:
  void observe(int count) {
    entries = search::random_entries(count, 1);
    std::vector<Observation> observations;
    for (int i = 0; i < count; ++i) {
      const Candidate guess{.predicted_us = 2.0 * (1 + i)};
      const double luck = std::exp(0.2 * i / (count - 1) - 0.1);
      observations.push_back({entries[i].problem.get(), &target, guess, 1.5 * luck * guess.predicted_us});
    }
    policy = parse_policy(to_json(Policy{.accuracies = accuracies_of(observations)}), "a test");
  }

  std::optional<Estimate> estimate_of(std::string_view fields, const Target& where) const {
    const ProblemPtr problem = parse_problem(formatted("gemm:n=1024,k=1024,{}", fields));
    return estimate(policy, *problem, where, problem->rank(where, 1).at(0).config);
  }

  const Target target{gpu::named_device("h200")};
  std::vector<sources::Entry> entries;
  Policy policy;
};

TEST_F(Estimates, HaveTheMedianErrorAndTheMarginOfNineInTen) {
  observe(201);
  const Estimate found = estimate_of("m=256", target).value();
  EXPECT_NEAR(found.us / parse_problem("gemm:m=256,n=1024,k=1024")->rank(target, 1)[0].predicted_us, 1.5,
              1e-3);
  EXPECT_NEAR(std::log1p(found.margin), 0.09, 0.002);
}

TEST_F(Estimates, AreGivenOnlyForProblemsLikeThoseObserved) {
  observe(40);
  EXPECT_TRUE(estimate_of("m=256,dtype=bf16", target));
  for (const char* other :
       {"m=8192", "m=256,layout=nn", "m=256,epilogue=bias", "m=256,batch=4", "m=256,dtype=e4m3"})
    EXPECT_FALSE(estimate_of(other, target)) << other;
  EXPECT_FALSE(estimate_of("m=256", {gpu::named_device("h100")}));
  EXPECT_FALSE(estimate_of("m=256", {target.device, {.mode = Mode::kOffline}}));
  EXPECT_FALSE(estimate_of("m=256", {target.device, {.constraints = {.sms = 64}}}));
}

TEST_F(Estimates, NeedTwentyObservationsAndDoNotOutliveTraining) {
  observe(19);
  EXPECT_FALSE(estimate_of("m=256", target));
  observe(20);
  ASSERT_TRUE(estimate_of("m=256", target));
  search::train_on_table(policy, search::simulated_table(search::random_entries(1, 1)), {.passes = 1}, {});
  EXPECT_FALSE(estimate_of("m=256", target));
}

// The stock kernel falls behind the cost model's best as M grows.
TEST(StockKernels, AreLearntAndBoundTheSpeedupOfAFirstGuess) {
  const auto table_of = [](int count, unsigned seed) {
    search::Table table = search::simulated_table(search::random_entries(count, seed));
    for (search::Sheet& sheet : table.sheets) {
      sheet.stock_us = sheet.problem->rank(sheet.target, 1).at(0).predicted_us *
                       std::pow(static_cast<double>(sheet.problem->tokens()) / 32, 0.25);
    }
    return table;
  };
  Policy policy;
  search::train_on_table(policy, table_of(60, 1), {.passes = 40, .members = 1}, {});
  policy.accuracies = accuracies_of(search::observe_first_guesses(policy, table_of(30, 2)));
  policy = parse_policy(to_json(policy), "a test");

  const search::Table unseen = table_of(20, 3);
  int within = 0;
  for (const Observation& each : search::observe_first_guesses(policy, unseen)) {
    const auto found = estimate(policy, *each.problem, *each.target, each.guess.config);
    const double speedup = each.measured_stock_us / each.measured_us;
    if (!found) continue;
    EXPECT_LT(found->most_speedup / found->least_speedup, 1.4) << "the speedups span a factor of 2";
    within += found->least_speedup <= speedup && speedup <= found->most_speedup ? 1 : 0;
  }
  EXPECT_GE(within, 12);
}

TEST_F(Estimates, HaveNoSpeedupWithoutTheStockKernelsTimes) {
  observe(40);
  EXPECT_EQ(estimate_of("m=256", target).value().most_speedup, 0);
}

}  // namespace
}  // namespace tilehound::policy
