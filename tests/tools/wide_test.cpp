#include "wide.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "base/error.hpp"
#include "quality.hpp"
#include "search/replay.hpp"
#include "search/simulation.hpp"
#include "support/temp_folder.hpp"

namespace tilehound::search {
namespace {

TEST(WideSearch, ResumesFindsTheBestAndScoresStrategiesAgainstIt) {
  const TempFolder folder;
  SimulatedReferee referee;
  referee.noise = 0.002;
  Host host;
  skip_compiling(host);
  Table table;
  for (const sources::Entry& entry : random_entries(3, 5))
    table.sheets.push_back({entry.problem, {referee.device()}});
  const Strategy random{.method = Method::kRandom, .seed = 9};
  const WideOptions options{.ranked = 60, .random = 10, .scored = {{random, 8}}, .save = [&] {
                              write_table(folder / "wide.gz", table);
                            }};

  host.interrupted = [&] { return referee.screened >= 100; };
  EXPECT_FALSE(search_widely(sheets_of(table), options, referee, host));
  table = read_table(folder / "wide.gz");
  EXPECT_FALSE(table.sheets[0].winner);
  EXPECT_GT(table.sheets[0].timings.size(), 20);
  host.interrupted = [] { return false; };
  EXPECT_TRUE(search_widely(sheets_of(table), options, referee, host));

  const auto truth = [](const Sheet& sheet, const Config& config) {
    return simulated_us(*sheet.problem, sheet.target, config);
  };
  for (const Sheet& sheet : table.sheets) {
    EXPECT_GE(std::ranges::count(sheet.timings, Origin::kRandom, &Timing::origin), 8);
    EXPECT_EQ(knob_value(sheet.winner.value(), "evict"), 0) << "only refinement finds that";
    for (const Timing& timing : sheet.timings) {
      EXPECT_EQ(&timing, sheet.find(timing.config)) << "timed twice";
      EXPECT_GT(truth(sheet, timing.config), 0.995 * sheet.best_us());
    }
  }

  EXPECT_EQ(replayed_quality(random, table, 8).recorded, 1);
  const Strategy model{Method::kModel};
  double product = 1;
  for (const Sheet& sheet : table.sheets)
    product *= truth(sheet, *sheet.winner) / truth(sheet, sheet.problem->rank(sheet.target, 1)[0].config);
  EXPECT_NEAR(replayed_quality(model, table, 1).share, std::cbrt(product), 0.005);
}

// Each batch is timed at a clock 10% below the last one's, and one problem does not fit.
class FailingReferee final : public referee::Referee {
 public:
  const gpu::Device& device() const override { return steady_.device(); }
  const Versions& versions() const override { return steady_.versions(); }
  std::vector<Verdict> screen(const Problem& problem, const Objective& objective,
                              const std::vector<jit::CubinPtr>& kernels) override {
    if (problem.tokens() == 1) fail(Cause::kOutOfMemory, "it is too large");
    std::vector<Verdict> verdicts = steady_.screen(problem, objective, kernels);
    for (Verdict& verdict : verdicts) verdict.us *= slowdown_;
    slowdown_ *= 1.1;
    return verdicts;
  }
  referee::Judgement judge(const Problem& /*problem*/, const Objective& /*objective*/,
                           const std::vector<jit::CubinPtr>& /*finalists*/) override {
    return {};
  }
  Verdict verify(const Problem& /*problem*/, const jit::CubinPtr& /*kernel*/) override { return {}; }

 private:
  SimulatedReferee steady_;
  double slowdown_ = 1;
};

TEST(WideSearch, OutlastsAFallingClockAndAProblemThatCannotRun) {
  FailingReferee referee;
  Host host;
  skip_compiling(host);
  Table table =
      open_table("", {parse_problem("gemm:m=1,n=64,k=64"), parse_problem("gemm:m=4096,n=4096,k=4096")},
                 referee.device());
  std::vector<std::string> warnings;
  const WideOptions options{
      .ranked = 60, .random = 0, .warn = [&](const std::string& text) { warnings.push_back(text); }};
  search_widely(sheets_of(table), options, referee, host);

  ASSERT_EQ(warnings.size(), 1);
  EXPECT_TRUE(warnings[0].starts_with("gemm:m=1,") && warnings[0].ends_with("too large")) << warnings[0];
  const Sheet& large = table.sheets[1];
  ASSERT_GE(large.timings.size(), 60);
  for (const Timing& timing : large.timings)
    EXPECT_NEAR(timing.us / simulated_us(*large.problem, large.target, timing.config), 1, 1e-6);
}

TEST(WideSearch, TimesALaterStrategysChoiceBesideTheOldWinner) {
  FailingReferee referee;
  Host host;
  skip_compiling(host);
  Table table = open_table("", {parse_problem("gemm:m=64,n=512,k=512")}, referee.device());
  search_widely(sheets_of(table), {.ranked = 30, .random = 0}, referee, host);
  const Sheet& sheet = table.sheets[0];
  const Config winner = sheet.winner.value();

  const Strategy later{.method = Method::kRandom, .seed = 9};
  const Config choice = first_guesses(later, {}, *sheet.problem, sheet.target, 1).at(0).config;
  ASSERT_EQ(sheet.find(choice), nullptr);
  search_widely(sheets_of(table), {.ranked = 30, .random = 0, .scored = {{later, 1}}}, referee, host);
  EXPECT_EQ(sheet.winner, winner);
  EXPECT_NEAR(
      replayed_quality(later, table, 1).share,
      simulated_us(*sheet.problem, sheet.target, winner) / simulated_us(*sheet.problem, sheet.target, choice),
      1e-6);
}

}  // namespace
}  // namespace tilehound::search
