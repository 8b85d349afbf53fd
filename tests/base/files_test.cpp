#include "base/files.hpp"

#include <gtest/gtest.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <atomic>
#include <csignal>
#include <thread>

#include "base/hash.hpp"
#include "base/subprocess.hpp"
#include "support/child.hpp"
#include "support/environment.hpp"
#include "support/errors.hpp"
#include "support/temp_folder.hpp"

namespace tilehound {
namespace {

namespace fs = std::filesystem;

TEST(Format, SplitKeepsEmptyPiecesAndJoinUndoesIt) {
  EXPECT_EQ(split("a,,b,", ','), (std::vector<std::string_view>{"a", "", "b", ""}));
  EXPECT_EQ(split("", ',').size(), 1U);
  EXPECT_EQ(join({"a", "", "b", ""}, ","), "a,,b,");
}

// The expected digits are xxh128sum's.
TEST(Hash, IsXxh3With128Bits) {
  EXPECT_EQ(content_hash(""), "99aa06d3014798d86001c324468d497f");
  EXPECT_EQ(content_hash("tilehound"), "7df0c7eb93a90118b7869bd7ad7e0437");
  EXPECT_EQ(content_hash(std::string(100'000, '\0')), "e1f876364c6fec62315c72a64b7df4d2");
}

TEST(Files, AnyBytesComeBackFromNewFolders) {
  const TempFolder folder;
  std::string bytes(100'001, '\0');
  for (size_t i = 0; i < bytes.size(); ++i) bytes[i] = static_cast<char>(i * 7);
  write_file_atomically(folder / "a b/c/file", bytes);
  EXPECT_EQ(read_file(folder / "a b/c/file"), bytes);
  write_file_atomically(folder / "a b/c/file", "");
  EXPECT_EQ(read_file(folder / "a b/c/file"), "");
}

TEST(Files, ErrorsNameThePathAndTheReason) {
  const TempFolder folder;
  const fs::path file = folder.write("file", "text");
  ASSERT_EQ(mkfifo((folder / "pipe").c_str(), 0600), 0);
  EXPECT_TRUE(fails_with(Cause::kStorage, "absent: No such file", [&] { read_file(folder / "absent"); }));
  EXPECT_TRUE(fails_with(Cause::kStorage, "Is a directory", [&] { read_file(folder.path()); }));
  EXPECT_TRUE(
      fails_with(Cause::kStorage, "file/x: Not a dir", [&] { write_file_atomically(file / "x", ""); }));
  EXPECT_TRUE(
      fails_with(Cause::kStorage, "not a regular", [&] { write_file_atomically(folder / "pipe", ""); }));
}

TEST(Files, ReplacingKeepsLinksAndPermissions) {
  const TempFolder folder;
  const fs::path file = folder.write("file", "old");
  fs::permissions(file, fs::perms::owner_all);
  fs::create_symlink(file, folder / "link");
  write_file_atomically(folder / "link", "new");
  EXPECT_TRUE(fs::is_symlink(folder / "link"));
  EXPECT_EQ(read_file(file), "new");
  EXPECT_EQ(fs::status(file).permissions(), fs::perms::owner_all);
}

TEST(Files, AReaderNeverSeesAPart) {
  const TempFolder folder;
  const std::string a(300'000, 'a');
  const std::string b(200'000, 'b');
  const fs::path file = folder.write("file", a);
  std::atomic<bool> done = false;
  const std::jthread writer([&] {
    for (int i = 0; i < 20; ++i) write_file_atomically(file, i % 2 == 0 ? b : a);
    done = true;
  });
  do {
    const std::string seen = read_file(file);
    ASSERT_TRUE(seen == a || seen == b) << seen.size() << " bytes";
  } while (!done);
}

const ChildCommand kWriteWithoutRoom("write-without-room", [](const std::vector<std::string>& arguments) {
  signal(SIGXFSZ, SIG_IGN);
  const rlimit limit{1000, 1000};
  setrlimit(RLIMIT_FSIZE, &limit);
  try {
    write_file_atomically(arguments[0], std::string(2000, 'x'));
  } catch (const Error& error) {
    send_to_parent(error.what());
  }
  return 0;
});

TEST(Files, AWriteThatRunsOutOfRoomLeavesTheOldFileAndNothingElse) {
  const TempFolder folder;
  const fs::path file = folder.write("file", "old");
  Subprocess child({"write-without-room", file});
  EXPECT_EQ(child.receive(std::chrono::minutes(1)).text,
            "cannot write " + file.string() + ": File too large");
  EXPECT_EQ(read_file(file), "old");
  EXPECT_EQ(std::distance(fs::directory_iterator(folder.path()), {}), 1);
}

TEST(Files, TheCacheFolderFollowsXdg) {
  const ScopedVariable home("HOME", "/home/someone");
  for (const auto& [value, expected] : {std::pair{"/cache", "/cache/tilehound"},
                                        {"relative", "/home/someone/.cache/tilehound"},
                                        {"", "/home/someone/.cache/tilehound"}}) {
    const ScopedVariable cache("XDG_CACHE_HOME", value);
    EXPECT_EQ(cache_folder(), expected);
  }
}

}  // namespace
}  // namespace tilehound
