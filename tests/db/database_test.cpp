#include "db/database.hpp"

#include <thread>

#include "base/files.hpp"
#include "db/samples.hpp"
#include "support/environment.hpp"
#include "support/errors.hpp"
#include "support/paths.hpp"
#include "support/temp_folder.hpp"

namespace tilehound::db {
namespace {

class DatabaseTest : public ::testing::Test {
 protected:
  TempFolder folder;
  std::filesystem::path path = folder / "new folder/results.db";
  Database database{path, kWrite};
  Provenance provenance = sample_provenance();
};

TEST_F(DatabaseTest, GivesTheLatestMeasurementOfEachConfigAndSource) {
  database.add_measurements(sample_key(1), provenance, {timed("a", 1), timed("b", 2)});
  database.add_measurements(
      sample_key(1), {provenance.versions, "another command"},
      {{"a", "source", {Outcome::kWrong, 0, "row 3"}}, {"b", "edited", {Outcome::kTimed, 4}}});
  const auto found = Database(path, kRead).measurements(sample_key(1), provenance.versions);
  ASSERT_EQ(found.size(), 3U);
  EXPECT_EQ(found[0].config, "b");
  EXPECT_EQ(found[0].verdict.us, 2);
  EXPECT_EQ(found[1].verdict.outcome, Outcome::kWrong);
  EXPECT_EQ(found[1].verdict.reason, "row 3");
  EXPECT_EQ(found[2].source_hash, "edited");
}

TEST_F(DatabaseTest, KeepsKeysAndVersionsApart) {
  database.add_measurements(sample_key(1), provenance, {timed("a", 1)});
  EXPECT_TRUE(database.measurements(sample_key(2), provenance.versions).empty());
  EXPECT_TRUE(database.measurements({"problem 1", "another GPU", "mixed"}, provenance.versions).empty());
  EXPECT_TRUE(database.measurements({"problem 1", "a GPU", "offline"}, provenance.versions).empty());
  EXPECT_TRUE(database.measurements(sample_key(1), {"590.0", "NVRTC 13.0", "cuBLAS 13.1.0"}).empty());
}

TEST_F(DatabaseTest, TextStaysText) {
  const std::string text = std::string("'); DROP TABLE winners; --\n\xff") + '\0' + "end";
  store_winner(database, {text, text, ""}, 1);
  ASSERT_EQ(database.winners().size(), 1U);
  EXPECT_EQ(database.winners()[0].key.problem, text);
  EXPECT_TRUE(database.winner({text, text, ""}));
}

TEST_F(DatabaseTest, AWinnerComesBackWhole) {
  const Winner stored = store_winner(database, sample_key(1), 7);
  const Winner found = Database(path, kRead).winner(sample_key(1)).value();
  EXPECT_EQ(found.config, "config 7");
  EXPECT_EQ(found.source_hash, "source");
  EXPECT_EQ(found.comparison.us, 10.5);
  EXPECT_EQ(found.comparison.noise, 0.01);
  ASSERT_EQ(found.comparison.baselines.size(), 2U);
  EXPECT_EQ(found.comparison.baselines[1].name, "lt_tuned");
  EXPECT_EQ(found.comparison.baselines[1].us, 11);
  EXPECT_EQ(found.comparison.baselines[1].recipe, "recipe");
  EXPECT_EQ(found.provenance.versions, provenance.versions);
  EXPECT_EQ(found.provenance.command, "tilehound tune");
  EXPECT_EQ(found.candidates, 30);
  EXPECT_EQ(database.cubin(stored)->image, sample_cubin(7)->image);
  EXPECT_FALSE(database.winner(sample_key(2)));
}

TEST_F(DatabaseTest, DropsACubinWithItsLastWinner) {
  const std::string shared = store_winner(database, sample_key(1), 1).cubin_hash;
  store_winner(database, sample_key(2), 1);
  store_winner(database, sample_key(1), 2);
  store_winner(database, sample_key(2), 1);
  EXPECT_NO_THROW(database.cubin({.cubin_hash = shared}));
  store_winner(database, sample_key(2), 2);
  EXPECT_TRUE(fails_with(Cause::kStorage, "missing kernel", [&] { database.cubin({.cubin_hash = shared}); }));
  EXPECT_EQ(database.winners().size(), 2U);
}

TEST_F(DatabaseTest, NoticesADamagedCubinAndANewTuneRepairsIt) {
  const std::string hash = store_winner(database, sample_key(1), 1).cubin_hash;
  run_sql(path, "UPDATE cubins SET image = x'00'");
  EXPECT_TRUE(fails_with(Cause::kStorage, "damaged", [&] { database.cubin({.cubin_hash = hash}); }));
  store_winner(database, sample_key(1), 1);
  EXPECT_EQ(database.cubin({.cubin_hash = hash})->image, sample_cubin(1)->image);
}

TEST_F(DatabaseTest, ASnapshotHasOneGpusResults) {
  const Winner mine = store_winner(database, sample_key(1), 1);
  store_winner(database, {"problem 1", "another GPU", "mixed"}, 2);
  const Snapshot snapshot = database.snapshot("a GPU");
  ASSERT_EQ(snapshot.winners.size(), 1U);
  EXPECT_EQ(snapshot.winners[0].config, mine.config);
  EXPECT_EQ(snapshot.cubins.size(), 1U);
  EXPECT_EQ(snapshot.other_gpus, std::vector<std::string>{"another GPU"});
}

TEST_F(DatabaseTest, TakesAWholeTuneFromManyThreadsAndStoresItCompactly) {
  provenance.command = std::string(2000, 'c');
  std::vector<Measurement> batch;
  for (int i = 0; i < 100; ++i) batch.push_back(timed(std::string(150, 'k') + std::to_string(i), i));
  {
    std::vector<std::jthread> threads;
    for (int thread = 0; thread < 8; ++thread) {
      threads.emplace_back([&, thread] {
        for (int i = thread; i < 600; i += 8) database.add_measurements(sample_key(i / 3), provenance, batch);
      });
    }
  }
  EXPECT_EQ(run_sql(path, "SELECT count(*) FROM measurements"), "60000");
  EXPECT_LT(
      std::stol(run_sql(path, "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size")),
      60000 * 64);
}

TEST_F(DatabaseTest, AReaderCannotWrite) {
  Database reader(path, kRead);
  EXPECT_TRUE(
      fails_with(Cause::kStorage, "only for reading", [&] { store_winner(reader, sample_key(1), 1); }));
}

TEST_F(DatabaseTest, APackIsOneFileThatIsReadOnceAndNeverWritten) {
  const Winner kept = store_winner(database, sample_key(1), 1);
  store_winner(database, sample_key(2), 2);
  const TempFolder elsewhere;
  const auto file = elsewhere / "model.pack";
  database.export_pack(file, {kept}, {{sample_key(1), "general", sample_cubin(3)}});
  EXPECT_TRUE(fails_with(Cause::kStorage, "is a pack", [&] { Database(file, kWrite); }));

  const Database pack(file, kRead);
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(elsewhere.path()), {}), 1);
  std::filesystem::resize_file(file, 0);
  EXPECT_TRUE(pack.is_pack());
  EXPECT_FALSE(database.is_pack());
  const Snapshot snapshot = pack.snapshot("a GPU");
  ASSERT_EQ(snapshot.winners.size(), 1U);
  EXPECT_EQ(snapshot.winners[0].comparison.baselines.size(), 2U);
  EXPECT_EQ(snapshot.cubins.at(kept.cubin_hash)->image, sample_cubin(1)->image);
  ASSERT_EQ(snapshot.general.size(), 1U);
  EXPECT_EQ(snapshot.general[0].cubin->image, sample_cubin(3)->image);
}

TEST_F(DatabaseTest, APackSaysNothingOfWhoTunedItOrWhen) {
  Winner winner = store_winner(database, sample_key(1), 1);
  winner.provenance.command = "tilehound tune /home/someone/secret-model";
  database.set_winner(winner, *sample_cubin(1));
  database.export_pack(folder / "first", database.winners(), {});
  database.export_pack(folder / "second", database.winners(), {});
  EXPECT_EQ(read_file(folder / "first").find("someone"), std::string::npos);
  EXPECT_TRUE(read_file(folder / "first") == read_file(folder / "second"));

  const Database pack(folder / "first", kRead);
  EXPECT_EQ(pack.winners().at(0).provenance.versions, provenance.versions);
  database.merge(pack);
  EXPECT_EQ(database.winners().at(0).provenance.command, winner.provenance.command);
}

TEST_F(DatabaseTest, APackOpensWhileAnotherProgramHoldsItsLock) {
  database.export_pack(folder / "pack", {store_winner(database, sample_key(1), 1)}, {});
  sqlite3* holder = nullptr;
  ASSERT_EQ(sqlite3_open((folder / "pack").c_str(), &holder), SQLITE_OK);
  EXPECT_EQ(sqlite3_exec(holder, "BEGIN EXCLUSIVE", nullptr, nullptr, nullptr), SQLITE_OK);
  EXPECT_EQ(Database(folder / "pack", kRead).winners().size(), 1U);
  sqlite3_close(holder);
}

TEST_F(DatabaseTest, ExportReplacesOnlyPacks) {
  const std::vector<Winner> winners = {store_winner(database, sample_key(1), 1)};
  const auto export_to = [&](const std::filesystem::path& file) { database.export_pack(file, winners, {}); };
  std::filesystem::create_symlink(path, folder / "link");
  const Database other(folder / "other.db", kWrite);
  EXPECT_TRUE(fails_with(Cause::kBadInput, "being exported", [&] { export_to(path); }));
  EXPECT_TRUE(fails_with(Cause::kBadInput, "being exported", [&] { export_to(folder / "link"); }));
  EXPECT_TRUE(fails_with(Cause::kBadInput, "not a pack", [&] { export_to(folder / "other.db"); }));
  EXPECT_TRUE(fails_with(Cause::kBadInput, "not a pack", [&] { export_to(folder.write("notes", "mine")); }));

  database.export_pack(folder / "pack", {}, {});
  export_to(folder / "pack");
  EXPECT_EQ(Database(folder / "pack", kRead).winners().size(), 1U);
}

TEST_F(DatabaseTest, APackHasOneObjective) {
  store_winner(database, sample_key(1), 1);
  store_winner(database, {"problem 1", "a GPU", "offline"}, 1);
  EXPECT_TRUE(fails_with(Cause::kBadInput, "one objective",
                         [&] { database.export_pack(folder / "pack", database.winners(), {}); }));
  EXPECT_FALSE(std::filesystem::exists(folder / "pack"));
}

// format1.sql stands for the files that users have. It never changes.
TEST(StoredFormat, Format1StillOpens) {
  const TempFolder folder;
  run_sql(folder / "old.db", read_file(test_data("db/format1.sql")));
  Database database(folder / "old.db", kWrite);
  const Key key{"gemm:m=16,n=64,k=32,batch=1,dtype=f16,out=f16,layout=tn,epilogue=none", "Example GPU",
                "mixed"};
  const Winner winner = database.winner(key).value();
  EXPECT_EQ(winner.config, "example:tile_m=64");
  EXPECT_EQ(winner.comparison.us, 2.5);
  EXPECT_EQ(winner.comparison.baselines.at(0).us, 3);
  EXPECT_EQ(database.cubin(winner)->image, "abc");
  EXPECT_EQ(database.measurements(key, winner.provenance.versions).at(1).verdict.outcome, Outcome::kWrong);
  store_winner(database, key, 1);
  EXPECT_EQ(database.winner(key)->config, "config 1");
}

TEST(DefaultPath, IsTheVariableOrElseInTheCache) {
  const ScopedVariable cache("XDG_CACHE_HOME", "/some/cache");
  const ScopedVariable empty("TILEHOUND_DB", "");
  EXPECT_EQ(default_path(), "/some/cache/tilehound/tilehound.db");
  const ScopedVariable named("TILEHOUND_DB", "mine.db");
  EXPECT_EQ(default_path(), "mine.db");
}

}  // namespace
}  // namespace tilehound::db
