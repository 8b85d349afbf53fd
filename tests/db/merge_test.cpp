#include <algorithm>
#include <random>

#include "base/files.hpp"
#include "base/format.hpp"
#include "ops/family.hpp"
#include "samples.hpp"
#include "support/errors.hpp"
#include "support/temp_folder.hpp"

namespace tilehound::db {
namespace {

void store_timed_winner(Database& database, const Key& key, int number, double us,
                        const std::string& family = "adopted", const std::string& source = "source") {
  Winner winner = store_winner(database, key, number);
  winner.config = formatted("{}:x={}", family, number);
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
      text += formatted("\n{} {} {} {} {} {}", key.problem, config, source, to_string(verdict.outcome),
                        verdict.us, verdict.reason);
    }
    if (const std::optional<Winner> winner = database.winner(key)) {
      text += formatted("\n{} won at {} with {} by {}", winner->config, winner->comparison.us,
                        speedup(winner->comparison), winner->provenance.command) +
              database.cubin(*winner)->hash;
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
      store_timed_winner(part, key, static_cast<int>(random() % 4), static_cast<double>(1 + random() % 2));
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

TEST(Merge, KeepsTheFasterWinnerOfAnyFamilyUnlessItsSourceHasChanged) {
  const Family& builtin = *builtin_families()[0];
  struct Case {
    std::string family, source;
    double us;
    bool beats_builtin_at_10_us;
  };
  for (const auto& [family, source, us, beats] : {Case{"adopted", "its own", 5, true},
                                                  {"adopted", "its own", 15, false},
                                                  {builtin.name + "_2", "its own", 5, true},
                                                  {builtin.name, builtin.headers->hash, 5, true},
                                                  {builtin.name, "an earlier release's", 5, false}}) {
    const TempFolder folder;
    Database first(folder / "first.db", kWrite);
    Database second(folder / "second.db", kWrite);
    for (const int key : {0, 1}) {
      store_timed_winner(key == 0 ? first : second, sample_key(key), 0, 10, builtin.name,
                         builtin.headers->hash);
      store_timed_winner(key == 0 ? second : first, sample_key(key), 1, us, family, source);
    }
    EXPECT_EQ(first.merge(second).winners, 1);
    for (const Winner& winner : first.winners()) {
      EXPECT_EQ(winner.comparison.us, beats ? us : 10) << family << " from " << source;
      EXPECT_EQ(winner.comparison.baselines.at(1).recipe, "recipe");
    }
  }
}

TEST(Merge, ADatabaseWithAnySectorZeroedIsRefusedOrArrivesWhole) {
  constexpr size_t kSector = 512;
  const TempFolder folder;
  {
    Database sound(folder / "sound.db", kWrite);
    for (int key = 0; key < 2; ++key) {
      std::vector<Measurement> batch{{"spills", "source", {Outcome::kUnfit, 0, std::string(2000, 'r')}}};
      for (int i = 1; i < 64; ++i) batch.push_back(timed(formatted("config {:40}", i), i + 0.5));
      sound.add_measurements(sample_key(key), {sample_provenance().versions, std::string(2000, 'c')}, batch);
      store_winner(sound, sample_key(key), 0);
    }
  }
  const std::string bytes = read_file(folder / "sound.db");
  const std::string expected = content_of(folder / "sound.db");
  for (size_t offset = 0; offset < bytes.size(); offset += kSector) {
    const std::string damaged = std::string(bytes).replace(offset, kSector, kSector, '\0');
    if (damaged == bytes) continue;
    const TempFolder attempt;
    try {
      const Database source(attempt.write("damaged.db", damaged), kRead);
      Database(attempt / "merged.db", kWrite).merge(source);
    } catch (const Error& error) {
      EXPECT_NE(std::string(error.what()).find("damaged.db"), std::string::npos) << error.what();
      continue;
    }
    EXPECT_TRUE(content_of(attempt / "merged.db") == expected) << "at byte " << offset;
  }
}

TEST(Merge, NeverBringsReplayedAndMeasuredRowsTogether) {
  const TempFolder folder;
  Database measured(folder / "measured.db", kWrite);
  Database replayed(folder / "replayed.db", kWrite);
  store_winner(measured, sample_key(0), 0);
  store_winner(replayed, {"problem 0", "replay of a GPU", "mixed"}, 1);
  EXPECT_TRUE(fails_with(Cause::kStorage, "holds measured", [&] { measured.merge(replayed); }));
  EXPECT_TRUE(fails_with(Cause::kStorage, "holds replayed", [&] { replayed.merge(measured); }));
  EXPECT_EQ(measured.winners().size() + replayed.winners().size(), 2);

  // Release 0.1 could put both in one file.
  measured.add_measurements(sample_key(1), sample_provenance(), {timed("a", 1)});
  store_winner(measured, sample_key(1), 1);
  run_sql(folder / "measured.db", "UPDATE keys SET gpu = 'replay of a GPU' WHERE problem = 'problem 1'");
  EXPECT_NO_THROW(store_winner(measured, sample_key(2), 2));
  Database clean(folder / "clean.db", kWrite);
  const Database::Merged merged = clean.merge(measured);
  EXPECT_EQ(merged.winners, 2);
  EXPECT_EQ(merged.measurements, 0);
}

TEST(Merge, ADamagedKernelLeavesTheDatabaseAsItWas) {
  const TempFolder folder;
  Database own(folder / "own.db", kWrite);
  Database other(folder / "other.db", kWrite);
  other.add_measurements(sample_key(0), sample_provenance(), {timed("config 0", 1)});
  store_timed_winner(other, sample_key(0), 0, 1);
  run_sql(folder / "other.db", "UPDATE cubins SET image = 'x'");
  EXPECT_TRUE(fails_with(Cause::kStorage, "other.db", [&] { own.merge(other); }));
  EXPECT_TRUE(own.measured_keys().empty());
}

}  // namespace
}  // namespace tilehound::db
