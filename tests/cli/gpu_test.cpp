#include "support/gpu.hpp"

#include <csignal>
#include <deque>

#include "base/error.hpp"
#include "db/database.hpp"
#include "program.hpp"
#include "support/environment.hpp"

namespace tilehound::cli {
namespace {

class GpuCommands : public ::testing::Test {
 protected:
  void SetUp() override { TILEHOUND_REQUIRE_GPU(); }

  // None while the database is still being made.
  std::vector<db::Winner> winners_so_far() const {
    try {
      return db::Database(path, db::Database::Access::kRead).winners();
    } catch (const Error&) {
      return {};
    }
  }

  TempFolder folder;
  const std::filesystem::path path = folder / "test.db";
  ScopedVariable database_variable{"TILEHOUND_DB", path};
};

void expect_measured(const nlohmann::json& row) {
  SCOPED_TRACE(row.dump());
  ASSERT_EQ(row.at("status"), "measured");
  const double best = std::min({row.at("cublas_us").get<double>(), row.at("lt_heuristic_us").get<double>(),
                                row.at("lt_tuned_us").get<double>()});
  EXPECT_NEAR(row.at("speedup").get<double>() * row.at("tilehound_us").get<double>() / best, 1, 1e-4);
}

TEST_F(GpuCommands, TunedWinnersAreBenchedVerifiedAndExported) {
  const Result tune =
      run({"tune", "16x256x512", "1000000x1000000x64", "256x256x256", "--candidates", "6", "--json"});
  ASSERT_TRUE(ended(tune, 1, "too large"));
  const nlohmann::json tuned = tune.rows();
  expect_measured(tuned.at(0));
  expect_measured(tuned.at(2));
  ASSERT_EQ(winners_so_far().size(), 2) << tune;

  const std::string pack = folder / "pack";
  ASSERT_TRUE(ended(run({"db", "export", pack}), 0));
  const Result verify = run({"verify", "--db", pack});
  EXPECT_TRUE(verify.status == 0 && contains(verify.out, "2 of 2 winners passed")) << verify;

  for (const char* mode : {"mixed", "offline", "server"}) {
    const Result bench = run({"bench", "16x256x512", "33x65x17", "--mode", mode, "--json"});
    ASSERT_TRUE(ended(bench, 0));
    const nlohmann::json rows = bench.rows();
    for (const nlohmann::json& row : rows) expect_measured(row);
    EXPECT_EQ(rows.at(0).at("mode"), mode);
    EXPECT_EQ(rows.at(0).at("config"), tuned[0].at("config"));
    EXPECT_EQ(rows.at(1).at("kernel"), "first_choice");
  }
}

TEST_F(GpuCommands, ASecondRunResumesAfterAKill) {
  constexpr int kShapes = 64;
  Words words{"tune", "--candidates", "2", "--json"};
  for (int m = 1; m <= kShapes; ++m) words.push_back(formatted("{}x128x128", m));
  Process first(words);
  ASSERT_TRUE(first.runs_until([&] { return !winners_so_far().empty(); })) << first.wait();
  first.send(SIGKILL);
  const size_t seen = winners_so_far().size();
  first.wait();
  const size_t kept = winners_so_far().size();
  EXPECT_GE(kept, std::max<size_t>(seen, 1));

  const Result second = run(words);
  ASSERT_TRUE(ended(second, 0));
  size_t reused = 0;
  for (const nlohmann::json& row : second.rows()) reused += row.at("status") == "stored" ? 1 : 0;
  EXPECT_EQ(reused, kept) << second;
  EXPECT_EQ(winners_so_far().size(), kShapes);
}

TEST_F(GpuCommands, EightProcessesShareOneDatabase) {
  std::deque<Process> processes;
  for (int m = 1; m <= 8; ++m) {
    processes.emplace_back(Words{"tune", formatted("{}x64x64", m), "64x64x64", "--candidates", "2", "--jobs",
                                 "2", "--mode", "offline"});
  }
  for (Process& process : processes) EXPECT_TRUE(ended(process.wait(), 0));
  EXPECT_EQ(winners_so_far().size(), 9);
}

}  // namespace
}  // namespace tilehound::cli
