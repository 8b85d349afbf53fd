// train, db merge, and tune's strategies, shards and rewards, on replayed measurements.
#include <set>

#include "base/files.hpp"
#include "db/samples.hpp"
#include "inputs.hpp"
#include "program.hpp"
#include "search/table.hpp"
#include "support/environment.hpp"
#include "support/errors.hpp"

namespace tilehound::cli {
namespace {

class Searching : public ::testing::Test {
 protected:
  // The cost model's best eight take the longer the better it thinks of them.
  Searching() {
    search::Table table;
    for (const std::string& shape : shapes) {
      const ProblemPtr problem = sources::read({shape}, {}).entries.at(0).problem;
      search::Sheet& sheet = table.sheets.emplace_back(search::Sheet{problem, {gpu::named_device("h100")}});
      for (const auto& [config, us] : problem->rank(sheet.target, 8)) {
        sheet.timings.push_back({config, us * (2 - 0.1 * static_cast<double>(sheet.timings.size()))});
      }
    }
    search::write_table(recorded, table);
  }

  Result with_shapes(Words command) const {
    command.insert(command.end(), shapes.begin(), shapes.end());
    return run(command);
  }

  std::set<std::string> winners(const std::string& database) const {
    std::set<std::string> found;
    for (const auto& row : run({"db", "list", "--json", "--db", folder / database}).rows()) {
      found.insert(row["m"].dump() + row["config"].dump() + row["gpu"].dump());
    }
    return found;
  }

  const Words shapes{"16x1024x1024", "128x2048x512", "700x512x4096", "2048x2048x2048", "33x4096x256"};
  TempFolder folder;
  std::string recorded = folder / "recorded.json.gz";
  ScopedVariable no_gpu{"CUDA_VISIBLE_DEVICES", ""};
  ScopedVariable cache{"XDG_CACHE_HOME", folder / "cache"};
};

TEST_F(Searching, MergedShardsHaveTheWinnersOfOneRun) {
  ASSERT_TRUE(ended(
      with_shapes({"tune", "--replay", recorded, "--strategy", "model", "--db", folder / "one.db"}), 0));
  for (const std::string shard : {"1", "2"}) {
    const Result result = with_shapes({"tune", "--json", "--replay", recorded, "--strategy", "model",
                                       "--shard", shard + "/2", "--db", folder / shard});
    EXPECT_EQ(result.rows().size(), shard == "1" ? 2 : 3);
  }
  const Words merge{"db", "merge", folder / "1", folder / "2", "--json", "--db", folder / "both.db"};
  EXPECT_EQ(run(merge).rows().at(1)["winners"], 3);
  EXPECT_EQ(run(merge).rows().at(1)["measurements"], 0);
  EXPECT_EQ(winners("both.db"), winners("one.db"));
  EXPECT_TRUE(contains(*winners("one.db").begin(), "replay of NVIDIA H100")) << "no runtime may take them";

  EXPECT_TRUE(ended(run({"db", "merge", folder / "1", recorded, "--db", folder / "new.db"}), 1,
                    "not a tilehound database"));
  EXPECT_FALSE(std::filesystem::exists(folder / "new.db"));
  EXPECT_TRUE(ended(with_shapes({"shapes", "--shard", "8/9"}), 0));
}

TEST_F(Searching, TrainingChangesWhatPlanPredictsAndResumes) {
  const auto predicted_us = [&] {
    return run({"plan", shapes[1], "--gpu", "h100", "--top", "1", "--json"})
        .rows()
        .at(0)["predicted_us"]
        .get<double>();
  };
  const double before = predicted_us();
  const auto curve =
      run({"train", "--from", recorded, "--validate", recorded, "--fresh", "--passes", "200", "--json"})
          .rows();
  EXPECT_LT(curve.front()["first_guess"], 0.85);
  EXPECT_GT(curve.back()["first_guess"], 0.95);
  EXPECT_GT(predicted_us(), 1.15 * before) << "the table's times are longer";
  EXPECT_EQ(run({"train", "--from", recorded, "--passes", "1", "--json"}).rows().at(0)["steps"],
            curve.back()["steps"]);
}

TEST_F(Searching, TrainingReplacesNoOtherFile) {
  const std::string before = read_file(recorded);
  EXPECT_TRUE(
      ended(run({"train", "--from", recorded, "--fresh", "--policy", recorded}), 2, "is not a policy"));
  EXPECT_EQ(read_file(recorded), before);
}

TEST_F(Searching, ARewardIsStoredWithItsResults) {
  const std::string reward = folder / "reward.json";
  folder.write("reward.json", R"({"weights": [{"m": 16, "weight": 1000}, {"m": 17, "weight": 1}]})");
  const std::string database = folder / "reward.db";
  EXPECT_TRUE(ended(with_shapes({"tune", "--replay", recorded, "--strategy", "model", "--reward", reward,
                                 "--budget", "13candidates", "--db", database}),
                    0, R"({"m":17,"weight":1.0} is for none)"));
  const auto row = run({"db", "list", shapes[0], "--json", "--db", database}).rows().at(0);
  EXPECT_TRUE(contains(row["command"].get<std::string>(), R"({"m":16,"weight":1000.0})"));
  EXPECT_GE(run({"db", "list", shapes[0], "--measurements", "--json", "--db", database}).rows().size(), 8);
}

TEST_F(Searching, AReplayIsLabelledEverywhere) {
  const std::string database = folder / "replay.db";
  const Result first =
      with_shapes({"tune", "--replay", recorded, "--db", database, "--report", folder / "r.html"});
  EXPECT_TRUE(contains(first.out, "Nothing was run")) << first;
  EXPECT_FALSE(contains(first.out, "measured") || contains(first.out, "baseline is installed")) << first;
  const std::string page = read_file(folder / "r.html");
  EXPECT_TRUE(contains(page, "Nothing here was measured") && contains(page, "replayed µs"));
  EXPECT_FALSE(contains(page, "passed its checks") || contains(page, ">measured<"));

  for (Words command :
       {Words{"tune", shapes[0], "--replay", recorded}, {"db", "list"}, {"db", "list", "--measurements"}}) {
    command.insert(command.end(), {"--db", database});
    EXPECT_TRUE(contains(run(command).out, "replayed")) << command[1];
    command.emplace_back("--csv");
    EXPECT_TRUE(contains(run(command).out, ",replayed")) << command[1];
    command.back() = "--json";
    EXPECT_EQ(run(command).rows().at(0)["status"], "replayed") << command[1];
  }
  EXPECT_TRUE(contains(run({"doctor", "--json", "--db", database}).out, "5 replayed winners"));
}

TEST_F(Searching, AReplayReachesNeitherAMeasuredDatabaseNorAPack) {
  const std::string measured = folder / "measured.db";
  const std::string replayed = folder / "replayed.db";
  ASSERT_TRUE(ended(with_shapes({"tune", "--replay", recorded, "--db", replayed}), 0));
  EXPECT_TRUE(ended(run({"db", "export", folder / "pack", "--db", replayed}), 1, "replayed"));

  std::filesystem::copy(replayed, measured);
  db::run_sql(measured, "UPDATE keys SET gpu = 'Example GPU', objective = 'offline'");
  const std::string before = read_file(measured);
  const ScopedVariable usual("TILEHOUND_DB", measured);
  EXPECT_TRUE(ended(with_shapes({"tune", "--replay", recorded}), 0));
  EXPECT_TRUE(ended(with_shapes({"tune", "--replay", recorded, "--db", measured}), 1, "holds measured"));
  EXPECT_TRUE(ended(run({"db", "merge", measured, replayed, "--db", folder / "new.db"}), 2, "replayed"));
  EXPECT_TRUE(read_file(measured) == before);
  EXPECT_FALSE(std::filesystem::exists(folder / "new.db"));

  // Release 0.1 could put both in one file.
  db::run_sql(measured, "UPDATE keys SET gpu = 'replay of Example GPU', objective = 'mixed' WHERE id > 1");
  const auto packed = run({"db", "export", folder / "pack", "--json"}).rows();
  EXPECT_TRUE(packed.size() == 1 && packed[0]["gpu"] == "Example GPU") << packed;
}

TEST_F(Searching, ASecondTablesReplayShowsNothingOfTheFirst) {
  search::Table table = search::read_table(recorded);
  for (search::Sheet& sheet : table.sheets) {
    for (search::Timing& timing : sheet.timings) timing.us *= 3;
  }
  search::write_table(folder / "slower.gz", table);
  ASSERT_TRUE(ended(
      with_shapes({"tune", "--replay", recorded, "--strategy", "refine", "--db", folder / "used.db"}), 0));

  const auto replay_into = [&](const std::string& database) {
    const Result tuned = with_shapes({"tune", "--replay", folder / "slower.gz", "--strategy", "refine",
                                      "--candidates", "2", "--csv", "--db", database});
    return tuned.out + run({"db", "list", shapes[0], "--measurements", "--csv", "--db", database}).out;
  };
  EXPECT_EQ(replay_into(folder / "used.db"), replay_into(folder / "new.db"));
}

TEST_F(Searching, MistakesAreNamed) {
  folder.write("table.xz", std::string("\3757zXZ\0\0\4", 8));
  const std::pair<Words, const char*> cases[] = {
      {{"tune", "8x8x8", "--strategy", "best"}, "the strategy is \"best\""},
      {{"tune", "8x8x8", "--shard", "3/2"}, "--shard is \"3/2\""},
      {{"tune", "8x8x8", "--shard", "0/0"}, "--shard is \"0/0\""},
      {{"tune", "8x8x8", "--budget", "0candidates"}, "at least 1"},
      {{"tune", "8x8x8", "--reward", folder / "missing.json"}, "missing.json"},
      {{"tune", "8x8x8", "--replay", folder / "missing.json", "--db", folder / "x.db"}, "missing.json"},
      {{"plan", "8x8x8", "--strategy", "model", "--policy", recorded}, "--policy needs"},
      {{"train", "--db", folder / "missing.db"}, "nothing to learn from"},
      {{"train", "--from", folder / "table.xz"},
       R"(table.xz: it is not text in UTF-8: line 1 has "\xfd7zXZ\x00\x00\x04"; save it as UTF-8, or unpack it)"},
      {{"train", "--from", recorded, "--mode", "offline"}, "no problem has two"}};
  for (const auto& [command, message] : cases) EXPECT_TRUE(ended(run(command), 2, message));
}

TEST(Devices, AreAllOrAListOfThoseThatThereAre) {
  EXPECT_EQ(parse_devices("all", 3), (std::vector{0, 1, 2}));
  EXPECT_EQ(parse_devices("2,0", 3), (std::vector{2, 0}));
  EXPECT_TRUE(fails_with(Cause::kBadInput, "0 to 2", [] { parse_devices("3", 3); }));
  EXPECT_TRUE(fails_with(Cause::kBadInput, "twice", [] { parse_devices("1,1", 3); }));
}

}  // namespace
}  // namespace tilehound::cli
