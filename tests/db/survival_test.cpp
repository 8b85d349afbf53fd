// Bad files, crashes, crowds and full disks.
#include <sys/resource.h>
#include <unistd.h>

#include <csignal>
#include <list>

#include "base/files.hpp"
#include "base/subprocess.hpp"
#include "db/samples.hpp"
#include "support/child.hpp"
#include "support/errors.hpp"
#include "support/temp_folder.hpp"

namespace tilehound::db {
namespace {

namespace fs = std::filesystem;
using Arguments = std::vector<std::string>;

// Arguments: the file, the first key, the number of keys, and optionally the most bytes that a file may have.
// Starts on the parent's word, and reports each key once it is stored, then "done" or the error.
const ChildCommand kWriter("db-writer", [](const Arguments& arguments) {
  if (arguments.size() > 3) {
    std::signal(SIGXFSZ, SIG_IGN);
    const rlimit limit{std::stoul(arguments[3]), std::stoul(arguments[3])};
    setrlimit(RLIMIT_FSIZE, &limit);
  }
  send_to_parent("ready");
  receive_from_parent();
  try {
    Database database(arguments[0], kWrite);
    const int first = std::stoi(arguments[1]);
    for (int i = first; i < first + std::stoi(arguments[2]); ++i) {
      database.add_measurements(sample_key(i), sample_provenance(), {timed("a", i), timed("b", i)});
      store_winner(database, sample_key(i), i);
      send_to_parent("stored");
    }
  } catch (const Error& error) {
    send_to_parent(error.what());
    return 1;
  }
  send_to_parent("done");
  return 0;
});

// Reports the number of winners that a reader sees, and then why a writer fails. With a second argument, no
// file may grow.
const ChildCommand kRestricted("db-restricted", [](const Arguments& arguments) {
  constexpr uid_t kNobody = 65534;  // Permissions do not bind root.
  if (arguments.size() > 1) {
    std::signal(SIGXFSZ, SIG_IGN);
    const rlimit nothing{0, 0};
    setrlimit(RLIMIT_FSIZE, &nothing);
  } else if (geteuid() == 0 && setuid(kNobody) != 0) {
    return 1;
  }
  try {
    send_to_parent(std::to_string(Database(arguments[0], kRead).winners().size()));
    Database writer(arguments[0], kWrite);
    store_winner(writer, sample_key(99), 99);
    send_to_parent("stored");
  } catch (const Error& error) {
    send_to_parent(error.what());
  }
  return 0;
});

std::string next_report(Subprocess& child) { return child.receive(std::chrono::seconds(120)).text; }

// How many keys the writer stored, up to `most`, and its last report.
std::pair<int, std::string> follow(Subprocess& writer, int most = 1 << 30) {
  int stored = 0;
  std::string report;
  while (stored < most && ((report = next_report(writer)) == "stored" || report == "ready")) {
    stored += report == "stored" ? 1 : 0;
  }
  return {stored, report};
}

void expect_keys(const fs::path& path, int first, int count) {
  const Database database(path, kRead);
  for (int i = first; i < first + count; ++i) {
    ASSERT_EQ(database.measurements(sample_key(i), sample_provenance().versions).size(), 2U) << i;
    ASSERT_EQ(database.cubin(database.winner(sample_key(i)).value())->image, sample_cubin(i)->image);
  }
  EXPECT_EQ(run_sql(path, "PRAGMA integrity_check"), "ok");
}

class Survival : public ::testing::Test {
 protected:
  std::string fill() const {
    {
      Database database(path, kWrite);
      for (int i = 0; i < 3; ++i) store_winner(database, sample_key(i), i);
    }
    return read_file(path);
  }

  void expect_refused_and_untouched(const std::string& message) const {
    const std::string before = read_file(path);
    EXPECT_TRUE(fails_with(Cause::kStorage, message, [&] { Database(path, kRead).snapshot("a GPU"); }));
    EXPECT_TRUE(fails_with(Cause::kStorage, message, [&] { Database(path, kWrite); }));
    EXPECT_TRUE(read_file(path) == before);
  }

  TempFolder folder;
  fs::path path = folder / "results.db";
};

TEST_F(Survival, AForeignFileIsLeftAlone) {
  for (const std::string& text : {std::string("x"), std::string("m,n,k\n1,2,3\n"), std::string(8192, '\0')}) {
    folder.write("results.db", text);
    expect_refused_and_untouched("is not a tilehound database");
  }
  fs::remove(path);
  run_sql(path, "CREATE TABLE customers (name)");
  expect_refused_and_untouched("is not a tilehound database");
}

TEST_F(Survival, ANewerFileIsLeftAlone) {
  fill();
  run_sql(path, "PRAGMA user_version = 2");
  expect_refused_and_untouched("from a newer tilehound");
}

TEST_F(Survival, ATruncatedFileIsLeftAlone) {
  const std::string whole = fill();
  for (const size_t size : {size_t{50}, size_t{100}, size_t{4096}, whole.size() / 2, whole.size() - 1}) {
    SCOPED_TRACE(size);
    folder.write("results.db", whole.substr(0, size));
    expect_refused_and_untouched("is damaged");
  }
}

TEST_F(Survival, ACorruptFileIsLeftAlone) {
  std::string bytes = fill();
  std::fill(bytes.begin() + 4096, bytes.begin() + 12 * 4096, '\x55');
  folder.write("results.db", bytes);
  expect_refused_and_untouched("is damaged");
}

TEST_F(Survival, ATruncatedPackIsRefused) {
  fill();
  const Database database(path, kRead);
  for (const uintmax_t missing : {1, 4096, 40000}) {
    database.export_pack(folder / "pack", database.winners(), {});
    fs::resize_file(folder / "pack", fs::file_size(folder / "pack") - missing);
    EXPECT_TRUE(fails_with(Cause::kStorage, "is damaged", [&] { Database(folder / "pack", kRead); }));
  }
}

TEST_F(Survival, ReadingCreatesNothing) {
  EXPECT_TRUE(fails_with(Cause::kStorage, "does not exist", [&] { Database(path, kRead); }));
  EXPECT_TRUE(fs::is_empty(folder.path()));
  EXPECT_TRUE(fails_with(Cause::kStorage, "is a folder", [&] { Database(folder.path(), kWrite); }));
  folder.write("results.db", "");
  EXPECT_TRUE(fails_with(Cause::kStorage, "is empty", [&] { Database(path, kRead); }));
  fill();
  EXPECT_EQ(Database(path, kRead).winners().size(), 3U);
  EXPECT_EQ(std::distance(fs::directory_iterator(folder.path()), {}), 1);
}

TEST_F(Survival, EightProcessesCreateAndWriteOneFile) {
  for (int round = 0; round < 3; ++round) {
    const fs::path file = folder / std::to_string(round) / "results.db";
    std::list<Subprocess> writers;
    for (int i = 0; i < 8; ++i)
      writers.emplace_back(Arguments{"db-writer", file, std::to_string(i * 10), "10"});
    for (Subprocess& writer : writers) ASSERT_EQ(next_report(writer), "ready");
    for (Subprocess& writer : writers) writer.send("go");
    for (Subprocess& writer : writers) ASSERT_EQ(follow(writer).second, "done");
    expect_keys(file, 0, 80);
  }
}

TEST_F(Survival, KillingAWriterLosesNothingStored) {
  for (const int count : {1, 7, 150}) {
    {
      Subprocess writer({"db-writer", path, std::to_string(count * 10000), "10000"});
      writer.send("go");
      ASSERT_EQ(follow(writer, count).first, count);
    }
    expect_keys(path, count * 10000, count);
  }
}

TEST_F(Survival, AFullDiskLosesNothingStored) {
  Subprocess writer({"db-writer", path, "0", "1000", "600000"});
  writer.send("go");
  const auto [stored, report] = follow(writer);
  EXPECT_GT(stored, 0);
  EXPECT_NE(report.find("free space"), std::string::npos) << report;
  expect_keys(path, 0, stored);
  Database resumed(path, kWrite);
  store_winner(resumed, sample_key(stored), stored);
  EXPECT_EQ(resumed.winners().size(), stored + 1U);
}

TEST_F(Survival, AFullDiskCanStillBeRead) {
  fill();
  Subprocess child({"db-restricted", path, "full"});
  EXPECT_EQ(next_report(child), "3");
  const std::string report = next_report(child);
  EXPECT_NE(report.find("free space"), std::string::npos) << report;
}

TEST_F(Survival, AReadOnlyFolderCanStillBeRead) {
  fill();
  for (const auto file_permissions : {fs::perms{0444}, fs::perms{0666}}) {
    fs::permissions(path, file_permissions);
    fs::permissions(folder.path(), fs::perms{0555});
    Subprocess child({"db-restricted", path});
    EXPECT_EQ(next_report(child), "3");
    const std::string report = next_report(child);
    EXPECT_NE(report.find("name another database"), std::string::npos) << report;
    fs::permissions(folder.path(), fs::perms::owner_all);
  }
}

}  // namespace
}  // namespace tilehound::db
