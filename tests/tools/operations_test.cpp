// What the policy and the search do for one operation, they do for all, the tests' own rownorm included.
#include <gtest/gtest.h>

#include <algorithm>
#include <set>

#include "ops/operation.hpp"
#include "policy/shipped.hpp"
#include "problems.hpp"
#include "search/replay.hpp"
#include "search/simulation.hpp"
#include "search/train.hpp"
#include "search/tune.hpp"
#include "support/errors.hpp"
#include "support/paths.hpp"
#include "support/temp_folder.hpp"

namespace tilehound::search {
namespace {

const std::vector<sources::Entry>& layers() {
  static const auto entries = read_layers(source_path("data/search/layers.txt"));
  return entries;
}

const std::vector<Subject>& subjects() {
  static const auto all = draw_subjects(source_path("data/search/problems.txt"), layers());
  return all;
}

Table quirky_table(std::span<const ProblemPtr> problems) {
  return simulated_table(mapped(problems, [](const ProblemPtr& each) { return sources::Entry{each}; }),
                         quirky_us);
}

TEST(Subjects, HoldOutFortyProblemsEachThatNothingElseHasAndThatKernelsTake) {
  const Target target{gpu::named_device("h100")};
  std::set<std::string> texts;
  for (const sources::Entry& entry : layers()) texts.insert(entry.problem->text());
  for (const Subject& subject : subjects()) {
    EXPECT_GE(subject.held_out.size(), 40) << subject.name;
    for (const auto* problems : {&subject.practice, &subject.held_out}) {
      for (const ProblemPtr& problem : *problems) {
        EXPECT_TRUE(texts.insert(problem->text()).second) << problem->text();
        EXPECT_GT(problem->profile(target, problem->rank(target, 1).at(0).config).predicted_us, 0);
      }
    }
  }
}

TEST(Subjects, KeepToTheirPatternsAndStayWhenThereIsMorePractice) {
  const TempFolder folder;
  const auto draw = [&](const std::string& heading) {
    const auto path =
        folder.write("problems.txt", heading + "\nrownorm:rows={1..3|50},\n  columns={64..256/64}\n");
    return draw_subjects(path, {{parse_problem("rownorm:rows=1,columns=64")}}).at(0);
  };
  const Subject all = draw("[norm 10 5]");
  std::set<std::string> drawn;
  for (const auto* problems : {&all.practice, &all.held_out}) {
    for (const ProblemPtr& problem : *problems) drawn.insert(problem->text());
  }
  std::set<std::string> expected;
  for (const int rows : {1, 2, 3, 50}) {
    for (const int columns : {64, 128, 192, 256})
      expected.insert(formatted("rownorm:rows={},columns={}", rows, columns));
  }
  expected.erase("rownorm:rows=1,columns=64");
  EXPECT_EQ(drawn, expected);
  EXPECT_EQ(mapped(draw("[norm 2 5]").held_out, &Problem::text), mapped(all.held_out, &Problem::text));
  EXPECT_TRUE(fails_with(Cause::kBadInput, "too few", [&] { draw("[norm 11 5]"); }));
}

TEST(Subjects, AMistakeIsToldWithItsLine) {
  const TempFolder folder;
  for (const char* second :
       {"rownorm:rows={1..9,columns=1", "rownorm:rows={9..1},columns=1", "rownorm:rows={3..8/2},columns=1",
        "rownorm:rows=1", "[a 1 1]", "[../b 1 1]", "[b 1 1 stack]"}) {
    const auto path = folder.write("problems.txt", formatted("[a 1 1]\n{}\n", second));
    EXPECT_TRUE(fails_with(Cause::kBadInput, "problems.txt:2: ", [&] { draw_subjects(path, {}); })) << second;
  }
}

TEST(EveryOperation, IsRecordedLearntAndReplayed) {
  const TempFolder folder;
  std::vector<Subject> all = subjects();
  const auto toy = folder.write("toy.txt", "[toy 6 6]\nrownorm:rows={1..99},columns={1..999}");
  all.push_back(draw_subjects(toy, {}).at(0));
  for (const Subject& subject : all) {
    SCOPED_TRACE(subject.name);
    write_table(folder / "table.gz", quirky_table(std::span(subject.practice).first(6)));
    const Table table = read_table(folder / "table.gz");
    ASSERT_EQ(table.skipped, 0) << table.why_skipped;

    const auto policy = std::make_shared<policy::Policy>();
    train_on_table(*policy, table, {.passes = 200, .members = 1}, {});
    const Validator validator(table);
    const double loss_of_model = 1 - validator.first_guess({});
    EXPECT_GT(loss_of_model, 0.01);
    EXPECT_LT(1 - validator.first_guess(*policy), loss_of_model / 2);

    const Sheet& sheet = table.sheets[0];
    for (const Subject& other : all) {
      const Problem& problem = *other.practice[0];
      if (&other != &subject && &problem.operation() == &sheet.problem->operation()) continue;
      EXPECT_EQ(policy::Advisor(*policy, problem, sheet.target).is_trained(), &other == &subject)
          << other.name;
    }

    Host host;
    skip_compiling(host);
    db::Database database;
    const Report report = tune({{sheet.problem}}, {.strategy = {Method::kPolicy, policy}},
                               *replay_referee(table), database, host)[0];
    ASSERT_EQ(report.status, Status::kReplayed) << report.reason;
    EXPECT_EQ(report.comparison.us, sheet.find(parse_config(report.config))->us);
  }
}

}  // namespace
}  // namespace tilehound::search
