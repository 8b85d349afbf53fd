// Replays the recorded wide search. If a deliberate change of the kernels' spaces or of the cost model fails
// this, docs/search.md says how to train and record again.
#include "quality.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <set>

#include "base/files.hpp"
#include "base/format.hpp"
#include "policy/shipped.hpp"
#include "scores.hpp"
#include "support/paths.hpp"

namespace tilehound::search {
namespace {

const Table& wide_table() {
  static const Table table = read_table(source_path("data/search/wide.json.gz"));
  return table;
}

Quality quality(Method method, int width) { return replayed_quality(Strategy{method}, wide_table(), width); }

class SearchQuality : public ::testing::Test {
#ifdef __SANITIZE_ADDRESS__
  void SetUp() override {
    GTEST_SKIP() << "it would take a minute here, and smaller tests run the same code";
  }
#endif
};

TEST_F(SearchQuality, TheRecordingStillFitsTheKernelsSpaces) {
  EXPECT_EQ(
      std::ranges::count_if(wide_table().sheets, [](const Sheet& sheet) { return sheet.winner.has_value(); }),
      200);
  EXPECT_GT(quality(Method::kModel, 1).recorded, 0.8);
}

TEST_F(SearchQuality, HasNotFallen) {
  EXPECT_GE(quality(Method::kModel, 1).share, 0.955);
  EXPECT_GE(quality(Method::kModel, 8).share, 0.975);
  EXPECT_GE(quality(kDefaultMethod, 1).share, 0.972);
}

// Of every operation that has a held-out table.
TEST_F(SearchQuality, IsWhatScoresCsvSays) {
  constexpr size_t kModel = 3;
  constexpr size_t kFirstGuess = 4;
  constexpr size_t kBestOf8 = 5;
  const auto cell = [](std::string_view row, size_t column) {
    return std::stod(std::string(split(row, ',').at(column)));
  };
  policy::Policy policy = policy::shipped_policy();
  const std::string now = score_tables(source_path("data"), policy);
  const std::string written = read_file(source_path("data/search/scores.csv"));
  const std::vector<std::string_view> rows = split(now, '\n');
  const std::vector<std::string_view> written_rows = split(written, '\n');
  ASSERT_EQ(rows.size(), written_rows.size()) << now;
  for (size_t row = 1; row + 1 < rows.size(); ++row) {
    for (const size_t column : {kFirstGuess, kBestOf8})
      EXPECT_GE(cell(rows[row], column), cell(written_rows[row], column) - 0.003) << rows[row];
    EXPECT_GE(cell(rows[row], kFirstGuess), cell(rows[row], kModel) - 0.005) << "it does harm: " << rows[row];
  }

  const std::vector<policy::Accuracy>& shipped = policy::shipped_policy().accuracies;
  ASSERT_EQ(policy.accuracies.size(), shipped.size());
  for (size_t i = 0; i < shipped.size(); ++i) {
    EXPECT_NEAR(policy.accuracies[i].bias, shipped[i].bias, 0.01) << shipped[i].domain;
    EXPECT_NEAR(policy.accuracies[i].margin, shipped[i].margin, 0.01) << shipped[i].domain;
  }
}

TEST_F(SearchQuality, TheProblemsAreUnseen) {
  std::set<std::string> seen;
  for (const char* file : {"data/search/tuned.json.gz", "data/search/practice.json.gz"}) {
    for (const Sheet& sheet : read_table(source_path(file)).sheets) seen.insert(sheet.problem->text());
  }
  for (const Sheet& sheet : wide_table().sheets) {
    EXPECT_FALSE(seen.contains(sheet.problem->text()) ||
                 policy::shipped_winner(*sheet.problem, sheet.target));
  }
}

}  // namespace
}  // namespace tilehound::search
