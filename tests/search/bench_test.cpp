#include "base/format.hpp"
#include "toy.hpp"

namespace tilehound::search {
namespace {

class Bench : public ToyTest {
 protected:
  std::vector<Report> run_bench(const BenchOptions& wanted) {
    return bench({toy_entry("a"), toy_entry("b")}, wanted, referee, &database, host);
  }
};

TEST_F(Bench, TakesThisModesWinnerThenAnyThenTheFirstChoice) {
  tune_one();
  referee.fastest = toy(1, 2);
  options.objective.mode = Mode::kOffline;
  tune_one();
  uncompilable = {toy_text(4, 3), toy_text(1, 2)};  // Winners come from the database.

  const std::vector<Report> mixed = run_bench({});
  EXPECT_EQ(mixed[0].config, toy_text(4, 3));
  EXPECT_EQ(mixed[0].choice, Choice::kWinner);
  EXPECT_EQ(mixed[0].comparison.us, 14.125) << "it is measured afresh";
  EXPECT_EQ(mixed[1].config, toy_text(0, 0));
  EXPECT_EQ(mixed[1].choice, Choice::kFirstChoice);
  EXPECT_EQ(mixed[1].predicted_us, 20);

  EXPECT_EQ(run_bench({.objective = {Mode::kOffline}})[0].config, toy_text(1, 2));
  EXPECT_EQ(run_bench({.objective = {Mode::kServer}})[0].choice, Choice::kWinner);
  EXPECT_EQ(database.winners().size(), 2);
}

TEST_F(Bench, RunsAPlansConfigsForTheirOwnProblem) {
  sources::Entry planned = toy_entry("a");
  planned.planned_configs = {toy_text(4, 3), "unknown", toy_text(1, 2)};
  const std::vector<Report> reports = bench({planned, toy_entry("b")}, {}, referee, &database, host);
  ASSERT_EQ(reports.size(), 4);
  EXPECT_EQ(reports[0].comparison.us, 10);
  EXPECT_EQ(reports[1].status, Status::kFailed);
  EXPECT_TRUE(reports[2].config == toy_text(1, 2) && reports[2].status == Status::kMeasured);
  EXPECT_EQ(reports[3].choice, Choice::kFirstChoice);
  EXPECT_EQ(bench({planned}, {.configs = {toy(0, 0)}}, referee, &database, host).size(), 1);
}

TEST_F(Bench, IgnoresAnotherGpusWinner) {
  const jit::CubinPtr cubin = jit::make_cubin(toy_text(5, 5));
  database.set_winner({.key = {"a", "another GPU", "mixed"},
                       .config = cubin->image,
                       .cubin_hash = cubin->hash,
                       .comparison = {.us = 1}},
                      *cubin);
  EXPECT_EQ(run_bench({})[0].choice, Choice::kFirstChoice);
}

TEST_F(Bench, GivesEachProblemAndConfigARowWithItsTimeOrReason) {
  referee.wrong = {toy_text(1, 1)};
  uncompilable = {toy_text(2, 2)};
  const std::vector<Report> reports = run_bench({.configs = {toy(7, 0), toy(1, 1), toy(2, 2), toy(4, 3)}});
  ASSERT_EQ(reports.size(), 8);
  EXPECT_EQ(reports[3].entry.problem->text(), "a");
  EXPECT_EQ(reports[4].entry.problem->text(), "b");
  EXPECT_EQ(reports[4].config, toy_text(7, 0));
  EXPECT_EQ(reports[4].reason, "unfit: x is too large");
  EXPECT_EQ(reports[5].reason, "wrong: row 3 differs");
  EXPECT_EQ(reports[6].reason, "it spills");
  EXPECT_EQ(reports[7].status, Status::kMeasured);
  EXPECT_EQ(reports[7].comparison.us, 10);
}

TEST_F(Bench, VerifyNamesTheWinnerThatIsWrong) {
  for (const int m : {1, 2}) {
    const jit::CubinPtr cubin = jit::make_cubin(toy_text(m, 0));
    database.set_winner({.key = key(formatted("gemm:m={},n=8,k=8", m)),
                         .config = cubin->image,
                         .cubin_hash = cubin->hash,
                         .comparison = {.us = 1}},
                        *cubin);
  }
  referee.wrong = {toy_text(2, 0)};
  const std::vector<Report> reports = verify(database.winners(), referee, database, host);
  ASSERT_EQ(reports.size(), 2);
  for (const Report& report : reports) {
    EXPECT_EQ(report.status, report.entry.problem->tokens() == 1 ? Status::kVerified : Status::kFailed);
  }
}

}  // namespace
}  // namespace tilehound::search
