// Opens every file of the archive with the `tilehound` program, and with no GPU.
#include "archive.hpp"
#include "base/files.hpp"
#include "base/format.hpp"
#include "db/database.hpp"
#include "ops/guide.hpp"
#include "support/environment.hpp"

namespace tilehound::cli {
namespace {

using nlohmann::json;

// One key of every row.
json column(const json& rows, const char* key) {
  json values = json::array();
  for (const json& row : rows) values.push_back(row.at(key));
  return values;
}

class Released : public ::testing::Test {
 protected:
  json list(const std::string& file) const {
    return run({"db", "list", "--json", "--db", files / file}).rows();
  }
  json measurements(const std::string& file) const {
    return run({"db", "list", "--measurements", "--json", "--db", files / file}).rows();
  }

  const ReleasedFiles files;
  const std::string workspace = files / "workspace";
  const ScopedVariable no_gpu{"CUDA_VISIBLE_DEVICES", ""};
  const ScopedVariable no_database{"TILEHOUND_DB", files / "absent.db"};
};

struct Tuned {
  std::string file;
  std::string gpu;
  std::vector<double> us;
};

std::vector<Tuned> tuned_files() {
  std::vector<Tuned> found;
  for (const std::string ending : {".db", ".pack"}) {
    found.push_back({"h100" + ending, "NVIDIA H100 80GB HBM3", {2.4875, 2.718, 2.2985, 3.0525, 5.608}});
    found.push_back({"h200" + ending, "NVIDIA H200", {2.438, 2.7305, 2.218, 3.0995, 5.6765}});
  }
  return found;
}

TEST_F(Released, DatabasesAndPacksListAllTheirRowsAndStayAsTheyAre) {
  for (const auto& [file, gpu, us] : tuned_files()) {
    SCOPED_TRACE(file);
    const std::string before = read_file(files / file);
    const json rows = list(file);
    ASSERT_EQ(column(rows, "tilehound_us"), json(us));
    EXPECT_EQ(column(rows, "gpu"), json(Words(5, gpu)));
    EXPECT_EQ(column(rows, "status"), json(Words(5, "measured")));
    for (const json& row : rows) EXPECT_GT(row.at("speedup"), 1);
    EXPECT_TRUE(rows[0].at("m") == 16 && rows[1].at("epilogue") == "swiglu" &&
                rows[2].at("scales") == "block" && rows[3].at("groups") == 4 && rows[4].at("kv_heads") == 2)
        << rows;
    EXPECT_EQ(measurements(file).size(), file.ends_with(".db") ? 20 : 0);
    EXPECT_TRUE(ended(run({"doctor", "--db", files / file}), 0));
    EXPECT_TRUE(read_file(files / file) == before);
  }
}

// No command reads a stored cubin's launch description without a GPU.
TEST_F(Released, EveryKernelHasItsLaunchDescription) {
  for (const auto& [file, gpu, us] : tuned_files()) {
    SCOPED_TRACE(file);
    const db::Snapshot stored = db::Database(files / file, db::Database::Access::kRead).snapshot(gpu);
    const auto launch = [](const db::Key& key, const jit::CubinPtr& cubin) {
      const ProblemPtr problem = parse_problem(key.problem);
      const Footprint footprint = guide_of(*problem).footprint(*problem, *cubin);
      return formatted("{} x {}", footprint.cluster, footprint.threads);
    };
    Words winners;
    for (const db::Winner& winner : stored.winners)
      winners.push_back(launch(winner.key, stored.cubins.at(winner.cubin_hash)));
    EXPECT_EQ(winners, (Words{"8 x 192", "1 x 192", "1 x 224", "1 x 192", "1 x 384"}));
    Words general;
    for (const db::GeneralKernel& kernel : stored.general)
      general.push_back(launch(kernel.key, kernel.cubin));
    EXPECT_EQ(general, file.ends_with(".db")
                           ? Words{}
                           : (Words{"1 x 128", "1 x 128", "1 x 352", "1 x 128", "1 x 384"}));
  }
}

TEST_F(Released, DatabasesAndPacksMergeAndExport) {
  const json merged =
      run({"db", "merge", files / "h100.pack", files / "h200.db", "--db", files / "h100.db", "--json"})
          .rows();
  EXPECT_EQ(column(merged, "measurements"), json({0, 20}));
  EXPECT_EQ(measurements("h100.db").size(), 40);

  ASSERT_TRUE(ended(run({"db", "export", files / "new.pack", "--db", files / "h200.pack"}), 0));
  json expected = list("h200.pack");
  for (json& row : expected) row["command"] = nullptr;
  EXPECT_EQ(list("new.pack"), expected);
}

TEST_F(Released, AReplayedDatabaseIsLabelled) {
  EXPECT_EQ(column(list("replayed.db"), "tilehound_us"), json({11.241, 8.646}));
  EXPECT_EQ(column(list("replayed.db"), "status"), json(Words(2, "replayed")));
  EXPECT_EQ(column(measurements("replayed.db"), "status"), json(Words(16, "replayed")));
  EXPECT_TRUE(ended(run({"db", "merge", files / "replayed.db", "--db", files / "h200.db"}), 1, "replayed"));
  EXPECT_TRUE(ended(run({"db", "merge", files / "replayed.db", "--db", files / "copy.db"}), 0));
  EXPECT_EQ(measurements("copy.db"), measurements("replayed.db"));
}

TEST_F(Released, APolicyPredictsAndGoesOnLearningFromADatabase) {
  const auto predicted_us = [](Words words) {
    words.insert(words.begin(), {"plan", "128x2048x512", "--gpu", "h200", "--json"});
    return column(run(words).rows(), "predicted_us");
  };
  EXPECT_NE(predicted_us({"--policy", files / "policy.json"}), predicted_us({"--strategy", "model"}));
  const json curve = run({"train", "--policy", files / "policy.json", "--from", files / "h200.db", "--passes",
                          "1", "--json"})
                         .rows();
  EXPECT_EQ(column(curve, "steps"), json({1, 2}));
  EXPECT_EQ(curve.back().at("measurements"), 20);
}

TEST_F(Released, ARecordingIsASourceAndTakesMoreCalls) {
  // A sanitized drop-in is preloaded into a program that is not.
  const ScopedVariable sanitizer("ASAN_OPTIONS", "verify_asan_link_order=0");
  const std::string recording = files / "recorded.csv";
  EXPECT_TRUE(ended(run({"run", "--record", recording, "--", "true"}), 0, "adding to the calls"));
  const json rows = run({"shapes", recording, "--json"}).rows();
  EXPECT_EQ(column(rows, "m"), json({64, 7, 7, 7, 7}));
  EXPECT_EQ(column(rows, "batch"), json({1, 1, 1, 3, 1}));
  EXPECT_EQ(column(rows, "layout"), json({"tn", "tn", "tn", "nt", "nn"}));
  EXPECT_EQ(column(rows, "epilogue"), json({"", "", "bias", "", "beta"}));
  EXPECT_EQ(column(rows, "calls"), json({2, 1, 1, 1, 1}));
}

TEST_F(Released, AWorkspaceHasItsTriesAndItsFamilyCompiles) {
  const json tries = run({"evolve", "log", "-w", workspace, "--json"}).rows();
  EXPECT_EQ(column(tries, "standing"), json({"version", "waiting", "refused"}));
  EXPECT_EQ(column(tries, "note"), json({"Start from tiled", "waits for a GPU", "does not compile"}));
  EXPECT_TRUE(contains(run({"evolve", "tool", "compile", "-w", workspace}).out, "registers"));
  const json tuned =
      run({"tune", "256x256x256", "--family", files / "workspace/family", "--candidates", "1", "--json"})
          .rows();
  EXPECT_TRUE(tuned.at(0).at("config") == "evolved:side=16,depth=32" && tuned[0].at("status") == "predicted")
      << tuned;

  EXPECT_TRUE(ended(run({"evolve", "tool", "checkout", "try=2", "-w", workspace}), 0));
  EXPECT_EQ(read_file(files / "workspace/family/kernel.cuh"), "not a kernel");
  EXPECT_EQ(read_file(files / "workspace/family/extra.h"), "// first try");
}

TEST_F(Released, ABatchIsImportedWithTheScoreThatAHostAdds) {
  EXPECT_TRUE(ended(run({"evolve", "import", files / "batch.json", "-w", workspace}), 0));
  json batch = json::parse(read_file(files / "batch.json"));
  batch["tries"][1]["score"] = json::parse(read_file(files / "workspace/tries/0002.json")).at("score");
  const json tries =
      run({"evolve", "import", files.write("batch.json", batch.dump()), "-w", workspace, "--json"}).rows();
  EXPECT_EQ(column(tries, "standing"), json({"version", "refused", "refused"}));
}

// The archive has neither, so these are written as that release documents them.
TEST_F(Released, ARewardAndAReplayTableOfFormat1AreRead) {
  const std::string reward = files.write("reward.json", R"({"format": 1, "mode": "mixed", "operands": "cold",
      "weights": [{"m": 1, "weight": 10}], "aggregate": "mean",
      "penalties": {"workspace_mib": 0.002, "kernels": 0.05}, "limits": {"workspace_mib": 16}})");
  EXPECT_EQ(run({"plan", "1x512x1024", "--reward", reward, "--json"}).rows().at(0).at("objective"),
            "mixed:penalty_workspace_mib=0.002,limit_workspace_mib=16,penalty_kernels=0.05");

  const json stored = measurements("h200.db");
  const json table{{"format", 1},
                   {"configs", {stored[0].at("config"), stored[1].at("config")}},
                   {"sheets",
                    {{{"problem", stored[0].at("problem")},
                      {"gpu", "NVIDIA H200"},
                      {"objective", "mixed"},
                      {"winner", 1},
                      {"timings", json::parse(R"([[0, 3.5, 0, "m"], [1, 2.5, 2.25, "g"]])")}}}}};
  const Result trained = run({"train", "--from", files.write("table.json", table.dump()), "--policy",
                              files / "new.json", "--passes", "1", "--json"});
  EXPECT_EQ(trained.rows().back().at("measurements"), 2);
}

}  // namespace
}  // namespace tilehound::cli
