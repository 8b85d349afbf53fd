#include <csignal>
#include <thread>

#include "base/files.hpp"
#include "base/subprocess.hpp"
#include "crashes.hpp"
#include "evolve/adopt.hpp"
#include "evolve/external.hpp"
#include "evolve/held_out.hpp"
#include "evolve/scoring.hpp"
#include "stage.hpp"
#include "support/child.hpp"
#include "support/environment.hpp"
#include "support/errors.hpp"

namespace tilehound::evolve {
namespace {

using Standings = std::vector<std::string>;
using Lineage = Stage;

TEST_F(Lineage, OnlyATryThatIsRightAndFasterBecomesAVersion) {
  EXPECT_TRUE(has(submit("// takes 8 us"), "try 1 (from 0): version 1, +25.00%"));
  EXPECT_TRUE(has(submit("// takes 9 us"), "slower"));
  EXPECT_TRUE(has(submit("// takes 7.99 us"), "tie"));
  EXPECT_TRUE(has(submit("// takes 1 us\n// is wrong if m=128"), "wrong: row 3 differs\n  on 128x64x64"));
  EXPECT_TRUE(has(submit("// takes 1 us\n// faults if side = 8"), "fault: an illegal address"));
  EXPECT_TRUE(has(submit("// does not compile"), "unfit: the kernel did not compile"));
  EXPECT_TRUE(has(submit("// takes 4 us if m=64"), "version 2"));
  EXPECT_EQ(standings(),
            (Standings{"version", "version", "slower", "tie", "refused", "refused", "refused", "version"}));

  const Score score = *workspace().best().score;
  EXPECT_NEAR(score.gain, std::sqrt(2), 1e-9);
  EXPECT_NEAR(score.total_gain, std::sqrt(10.0 / 4 * 10 / 8), 1e-9);
  EXPECT_NEAR(score.speedup, ScriptedReferee::kBaselineUs / std::sqrt(4 * 8), 1e-9);
  EXPECT_TRUE(has(use("lineage"), "try 4 (from 1): refused (wrong: row 3 differs)"));
  EXPECT_TRUE(has(use("lineage", {{"try", 2}}), "+// takes 9 us"));
}

TEST_F(Lineage, NoiseSeldomPassesForAGain) {
  referee.jitter = 0.03;
  for (int i = 0; i < 20; ++i) submit("// the same, " + std::to_string(i));
  EXPECT_LE(*workspace().best().version, 1);
  EXPECT_TRUE(has(submit("// takes 8 us"), ": version"));
}

TEST_F(Lineage, ANewKnobIsTimedAtEachValue) {
  use("edit", {{"path", "family.json"},
               {"old", "}]"},
               {"new", R"(}, {"name": "trick", "values": [0, 1, 2], "meaning": ""}])"}});
  use("edit",
      {{"path", "kernel.cuh"}, {"old", kFirstLine}, {"new", "// takes 10 us\n// takes 5 us if trick = 2\n"}});
  const std::string result = use("score", {{"note", "a trick"}});
  EXPECT_TRUE(has(result, "version 1, +100.00%"));
  EXPECT_TRUE(has(result, "trick=2"));
}

TEST_F(Lineage, KnobsAloneEarnNothing) {
  use("edit",
      {{"path", "family.json"}, {"old", "}]"}, {"new", R"(}, {"name": "a", "values": [0, 1], "meaning": ""},
                                                                    {"name": "b", "values": [0, 1], "meaning": ""}])"}});
  use("write",
      {{"path", "kernel.cuh"}, {"text", "// takes 9 us\n// takes 5 us if a = 1\n// takes 9 us if b = 0\n"}});
  ASSERT_TRUE(has(use("score", {{"note", "two knobs that help only together"}}), "version 1"));
  use("edit",
      {{"path", "family.json"}, {"old", "\"format\": 1,"}, {"new", R"("format": 1, "hints": ["a=1,b=1"],)"}});
  EXPECT_TRUE(has(use("score", {{"note", "a hint"}}), "tie"));
  EXPECT_TRUE(has(workspace().best().score->timings[0].settings[0], "a=1,b=1"));
}

TEST_F(Lineage, TheSameFilesAreNotScoredTwice) {
  submit("// takes 11 us");
  const Answer again = toolbox.call("score", {{"note", "again"}});
  EXPECT_TRUE(again.failed && has(again.text, "try 1 (from 0): slower"));
}

TEST_F(Lineage, ABatchIsScoredElsewhereAndItsBestGainIsKept) {
  remove_gpu();
  EXPECT_TRUE(has(submit("// takes 9 us if m=64"), "waits for a batch"));
  submit("// takes 8 us if m=128");
  submit("// is wrong");
  submit("// does not compile");
  EXPECT_EQ(standings(), (Standings{"version", "waiting", "waiting", "waiting", "refused"}));

  const Batch batch = scored(workspace().batch());
  EXPECT_TRUE(batch.task.held_out.empty());
  EXPECT_EQ(workspace().take_scores(batch), (std::vector{0, 1, 2, 3}));
  EXPECT_TRUE(workspace().take_scores(batch).empty());
  EXPECT_EQ(standings(), (Standings{"version", "outdone", "version", "refused", "refused"}));

  use("checkout", {{"try", 0}});
  use("merge", {{"try", 1}});
  EXPECT_EQ(use("diff", {{"try", 1}}), "The working copy is the same as try 1.\n");
}

TEST_F(Lineage, AGainOverAnEarlierVersionWaitsToMeetTheBest) {
  remove_gpu();
  submit("// takes 8 us");
  const Batch first = workspace().batch();
  submit("// takes 9 us");
  Batch second = workspace().batch();
  second.tries.erase(second.tries.begin() + 1);
  workspace().take_scores(scored(first));
  workspace().take_scores(scored(second));
  EXPECT_EQ(standings(), (Standings{"version", "version", "waiting"}));
  score_what_waits();
  EXPECT_EQ(standings().back(), "slower");
}

TEST_F(Lineage, AnInterruptedBatchGoesOnWhereItStopped) {
  const Machine machine = toolbox.machine;
  remove_gpu();
  submit("// takes 9 us");
  submit("// takes 8 us");
  Batch batch = workspace().batch();
  Machine hurried = machine;
  hurried.host.interrupted = [&] { return batch.tries[1].score.has_value(); };
  score_batch(batch, hurried, [] {});
  EXPECT_FALSE(batch.tries[2].score);
  workspace().take_scores(scored(batch));
  EXPECT_EQ(standings(), (Standings{"version", "outdone", "version"}));
}

TEST_F(Lineage, ScoresOfOtherFilesAreRefused) {
  remove_gpu();
  submit("// takes 11 us");
  Batch batch = workspace().batch();
  batch.tries[1].files["kernel.cuh"] = "// takes 1 us\n";
  batch = scored(batch);
  EXPECT_TRUE(fails_with(Cause::kBadInput, "another workspace", [&] { workspace().take_scores(batch); }));
}

TEST_F(Lineage, TheScoringHostRefusesAPathOutsideTheFamily) {
  remove_gpu();
  submit("// takes 1 us");
  Batch batch = workspace().batch();
  batch.tries[1].files["../outside.h"] = "";
  EXPECT_TRUE(has(scored(batch).tries[1].score->refusal, "outside the workspace"));
}

TEST_F(Lineage, ATryThatIsInterruptedWhileCompilingGoesOnWaiting) {
  Machine stuck = toolbox.machine;
  submit("// takes 11 us");
  remove_gpu();
  submit("// takes 9 us");
  std::promise<jit::CubinPtr> never;
  stuck.host.compile = [pending = never.get_future().share()](const jit::Program&) { return pending; };
  stuck.host.interrupted = [asked = 0]() mutable { return ++asked > 2; };
  Batch batch = workspace().batch();
  score_batch(batch, stuck, [] {});
  EXPECT_FALSE(batch.tries.back().score);
}

TEST_F(Lineage, GitHasACommitForEachVersion) {
  if (const std::string why = workspace().mirror_to_git(); has(why, "not installed")) GTEST_SKIP() << why;
  submit("// takes 9 us");
  submit("// takes 12 us");
  folder.write("workspace/lineage.git/refs/heads/main.lock", "");
  submit("// takes 8 us");
  const std::string where = "--git-dir=" + (toolbox.workspace / "lineage.git").string();
  EXPECT_EQ(output_of({"git", where, "log", "--format=%s"}),
            "// takes 8 us\n// takes 9 us\nStart from mine\n");
  EXPECT_EQ(output_of({"git", where, "show", "main:kernel.cuh"}),
            "// takes 10 us\n// takes 9 us\n// takes 8 us\n");
}

TEST_F(Lineage, NeedsNoGit) {
  const ScopedVariable path("PATH", "");
  const ScopedVariable toolkit("CUDA_HOME", folder.path());
  EXPECT_TRUE(has(submit("// takes 9 us"), "version 1"));
  EXPECT_TRUE(has(workspace().mirror_to_git(), "git is not installed"));
}

// Adds ever faster versions for as long as it lives.
const ChildCommand kImprover("improve", [](const std::vector<std::string>& arguments) {
  for (;;) {
    Workspace workspace(arguments.at(0));
    FamilyFiles files = workspace.best().files;
    files["kernel.cuh"] += formatted("// {}\n", workspace.tries().size());
    workspace.set_working_copy(files);
    workspace.add_try({.files = files});
    Batch batch = workspace.batch();
    for (Try& tried : batch.tries) {
      if (!tried.score) tried.score = Score{.rival = batch.best, .gain = 2};
    }
    workspace.take_scores(batch);
    send_to_parent("");
  }
  return 0;
});

TEST_F(Lineage, IsWholeAfterAKillAtAnyMoment) {
  const ScopedVariable litter("TMPDIR", folder.path());
  std::mt19937 random(1);
  for (int kills = 1; kills <= 12; ++kills) {
    {
      Subprocess child({"improve", toolbox.workspace});
      ASSERT_EQ(child.receive(std::chrono::seconds(60)).status, Subprocess::Reply::Status::kReceived);
      std::this_thread::sleep_for(std::chrono::microseconds(random() % 30'000));
    }
    const Workspace survivor = workspace();
    std::vector<int> versions;
    for (const Try& tried : survivor.tries()) {
      if (tried.version) versions.push_back(*tried.version);
    }
    std::ranges::sort(versions);
    ASSERT_GT(std::ssize(versions), kills);
    for (int i = 0; i < std::ssize(versions); ++i) ASSERT_EQ(versions[i], i);
  }
}

class Adoption : public Stage {
 protected:
  void examine() { score_what_waits(Exam{}); }
  void adopt_best() {
    const Workspace opened = workspace();
    adopt(opened, opened.best());
  }

  ScopedVariable families_{"TILEHOUND_FAMILIES", folder / "adopted"};
};

TEST_F(Adoption, TakesAVersionThatWinsOnTheHeldOutProblems) {
  submit("// takes 9 us");
  EXPECT_TRUE(fails_with(Cause::kUnavailable, "has not met the held-out", [&] { adopt_best(); }));
  examine();
  adopt_best();
  const std::vector<const Family*> adopted =
      load_adopted_families([](std::string_view warning) { FAIL() << warning; });
  ASSERT_EQ(adopted.size(), 1U);
  EXPECT_EQ(adopted[0]->name, "evolved");
  EXPECT_TRUE(has(adopted[0]->headers->files.at("kernel.cuh"), "takes 9 us"));
}

TEST_F(Adoption, ASecondOneIsAllOrNothingAtAnyKill) {
  submit("// takes 9 us");
  examine();
  adopt_best();
  submit("// takes 8 us");
  examine();
  const Workspace opened = workspace();
  const auto check = [&](const std::filesystem::path& copy) {
    const ScopedVariable families("TILEHOUND_FAMILIES", copy);
    ASSERT_EQ(load_adopted_families([](std::string_view warning) { FAIL() << warning; }).size(), 1U);
    const FamilyFiles files = read_family_files(copy / "evolved");
    EXPECT_TRUE(files == opened.find_try(1).files || files == opened.find_try(2).files);
    EXPECT_EQ(read_family_files(adopt(opened, opened.best())), opened.best().files);
  };
  const auto adopt_again = [&] { adopt(opened, opened.best()); };
  EXPECT_GT(for_each_crash(adopted_folder(), adopt_again, check), 5);
}

TEST_F(Adoption, RefusesAVersionThatIsFastOnlyWhereItWasScored) {
  EXPECT_TRUE(has(submit("// takes 5 us if m=64,\n// takes 5 us if m=128,"), "version 1"));
  examine();
  EXPECT_TRUE(fails_with(Cause::kUnavailable, "not faster", [&] { adopt_best(); }));
}

TEST_F(Adoption, RefusesAVersionThatIsWrongOnAHeldOutProblem) {
  EXPECT_TRUE(has(submit("// takes 5 us\n// is wrong if m=56,"), "version 1"));
  examine();
  EXPECT_TRUE(fails_with(Cause::kUnavailable, "row 3 differs", [&] { adopt_best(); }));
}

TEST_F(Adoption, KeepsEveryExamAndNeverForgetsAWrongResult) {
  submit("// takes 9 us");
  const Batch passed = scored(workspace().batch(Exam{}));
  Batch failed = passed;
  failed.exam->score = Score{.refusal = "wrong: row 3 differs"};
  for (const Batch& batch : {failed, passed, passed}) workspace().take_scores(batch);
  EXPECT_EQ(workspace().exams_of({.id = 1}).size(), 2U);
  EXPECT_TRUE(fails_with(Cause::kUnavailable, "row 3 differs", [&] { adopt_best(); }));
}

TEST_F(Adoption, NoToolShowsAHeldOutProblem) {
  submit("// takes 9 us");
  examine();
  const std::string shown = use("task") + use("list") + use("lineage") + use("lineage", {{"try", 1}}) +
                            use("search", {{"text", "m=56"}});
  EXPECT_FALSE(has(shown, "56x64x64"));
  EXPECT_FALSE(has(shown, "gemm:m=56"));
  EXPECT_TRUE(toolbox.call("read", {{"path", "workspace.json"}}).failed);
}

TEST(HeldOut, AreAtLeastTenAndNeverScored) {
  for (const int count : {1, 3, 13, 14, 40}) {
    for (const int first : {1, 8, 200}) {
      std::vector<ProblemPtr> problems;
      for (int i = 0; i < count; ++i)
        problems.push_back(parse_problem(formatted("gemm:m={},n=8,k=8", first * (i + 1))));
      Task task;
      divide_problems(problems, {}, task);
      std::set<std::string> all(task.problems.begin(), task.problems.end());
      all.insert(task.held_out.begin(), task.held_out.end());
      EXPECT_GE(task.held_out.size(), 10U);
      EXPECT_EQ(all.size(), task.problems.size() + task.held_out.size());
      EXPECT_EQ(task.problems.size(), count < 14 ? count : std::min(8, count - 10));
    }
  }
  const ProblemPtr one = parse_problem("gemm:m=8,n=8,k=8");
  Task task;
  EXPECT_TRUE(
      fails_with(Cause::kBadInput, "both scored and held out", [&] { divide_problems({one}, {one}, task); }));
  task = {};
  EXPECT_TRUE(fails_with(Cause::kBadInput, "at least 10",
                         [&] { divide_problems({one}, {one->with_tokens(9)}, task); }));
}

}  // namespace
}  // namespace tilehound::evolve
