#include <algorithm>
#include <random>

#include "base/format.hpp"
#include "ops/family.hpp"
#include "samples.hpp"
#include "support/errors.hpp"
#include "support/temp_folder.hpp"

namespace tilehound::db {
namespace {

void crown(Database& database, const Key& key, int number, double us, const std::string& source = "source") {
  Winner winner = store_winner(database, key, number);
  winner.comparison.us = us;
  winner.source_hash = source;
  database.set_winner(winner, *sample_cubin(number));
}

// All that a reader can see.
std::string content_of(const std::filesystem::path& path) {
  const Database database(path, kRead);
  std::string text =
      run_sql(path, "SELECT (SELECT count(*) FROM measurements) || ' ' || (SELECT count(*) FROM cubins)");
  for (const auto& [key, versions] : database.measured_keys()) {
    for (const auto& [config, source, verdict] : database.measurements(key, versions)) {
      text += formatted("\n{} {} {} {}", key.problem, config, to_string(verdict.outcome), verdict.us);
    }
    if (const std::optional<Winner> winner = database.winner(key)) {
      text += formatted("\n{} won at {}", winner->config, winner->comparison.us) +
              database.cubin(winner->cubin_hash)->hash;
    }
  }
  return text;
}

TEST(Merge, DependsNeitherOnOrderNorOnRepeats) {
  const TempFolder folder;
  std::mt19937 random(7);
  std::vector<std::string> parts{"a.db", "b.db", "c.db"};
  for (const std::string& name : parts) {
    Database part(folder / name, kWrite);
    for (int i = 0; i < 20; ++i) {
      const Key key = sample_key(static_cast<int>(random() % 5));
      Measurement taken =
          timed(formatted("config {}", random() % 4), static_cast<double>(1 + random() % 100'000));
      if (random() % 5 == 0) taken.verdict = {Outcome::kWrong, 0, formatted("{}: row {} differs", name, i)};
      part.add_measurements(key, sample_provenance(), {taken});
      crown(part, key, static_cast<int>(random() % 4), static_cast<double>(1 + random() % 2));
    }
  }
  // As an older tilehound stored them.
  run_sql(folder / "b.db", "UPDATE measurements SET stored_at = 4e9");
  run_sql(folder / "c.db", "UPDATE measurements SET stored_at = 4e9");

  std::string expected;
  do {
    const std::filesystem::path path = folder / join(parts, "");
    {
      Database whole(path, kWrite);
      for (const std::string& name : parts) whole.merge(Database(folder / name, kRead));
      for (const std::string& name : parts) {
        const Database::Merged again = whole.merge(Database(folder / name, kRead));
        EXPECT_EQ(again.measurements + again.winners, 0);
      }
      EXPECT_EQ(whole.merge(Database(path, kRead)).measurements, 0);
    }
    if (expected.empty()) expected = content_of(path);
    EXPECT_EQ(content_of(path), expected);
  } while (std::ranges::next_permutation(parts).found);
  EXPECT_TRUE(expected.starts_with("60 ")) << expected;

  Database(folder / "c.db", kWrite).merge(Database(folder / "a.db", kRead));
  Database(folder / "b.db", kWrite).merge(Database(folder / "c.db", kRead));
  EXPECT_EQ(content_of(folder / "b.db"), expected);
}

TEST(Merge, KeepsTheFasterWinnerUnlessItsSourceIsStale) {
  const TempFolder folder;
  Database own(folder / "own.db", kWrite);
  Database other(folder / "other.db", kWrite);
  crown(own, sample_key(0), 0, 10);
  crown(other, sample_key(0), 1, 9);
  crown(own, sample_key(1), 2, 10, builtin_families()[0]->headers->hash);
  crown(other, sample_key(1), 3, 9);

  EXPECT_EQ(own.merge(other).winners, 1);
  EXPECT_EQ(own.winner(sample_key(0)).value().config, "config 1");
  EXPECT_EQ(own.winner(sample_key(0)).value().comparison.baselines.at(1).recipe, "recipe");
  EXPECT_EQ(own.winner(sample_key(1)).value().config, "config 2");
}

TEST(Merge, ADamagedKernelLeavesTheDatabaseAsItWas) {
  const TempFolder folder;
  Database own(folder / "own.db", kWrite);
  Database other(folder / "other.db", kWrite);
  other.add_measurements(sample_key(0), sample_provenance(), {timed("config 0", 1)});
  crown(other, sample_key(0), 0, 1);
  run_sql(folder / "other.db", "UPDATE cubins SET image = 'x'");
  EXPECT_TRUE(fails_with(Cause::kStorage, "other.db", [&] { own.merge(other); }));
  EXPECT_TRUE(own.measured_keys().empty());
}

}  // namespace
}  // namespace tilehound::db
