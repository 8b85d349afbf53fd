// Workspaces that are damaged, come from someone else, or meet a crash.
#include "base/files.hpp"
#include "cli/program.hpp"
#include "crashes.hpp"
#include "evolve/prompts.hpp"
#include "stage.hpp"
#include "support/environment.hpp"
#include "support/errors.hpp"
#include "support/paths.hpp"

namespace tilehound::evolve {
namespace {

namespace fs = std::filesystem;

using Workspaces = Stage;

TEST_F(Workspaces, AMissingRecordIsNamedAndHidesNoOther) {
  const std::string example = folder / "example";
  fs::copy(source_path("examples/evolved"), example, fs::copy_options::recursive);
  nlohmann::json expected = cli::run({"evolve", "log", "-w", example, "--json"}).rows();
  ASSERT_EQ(expected.size(), 23U);
  fs::remove(example + "/tries/0005.json");

  const cli::Result log = cli::run({"evolve", "log", "-w", example, "--json"});
  EXPECT_TRUE(cli::ended(log, 0, "tries/0005.json is missing"));
  nlohmann::json rows = log.rows();
  EXPECT_EQ(rows.at(5)["standing"], "missing");
  rows.erase(5);
  expected.erase(5);
  EXPECT_EQ(rows, expected);
  EXPECT_TRUE(cli::ended(cli::run({"evolve", "tool", "-w", example, "checkout", "try=5"}), 2, "0005.json"));
  EXPECT_TRUE(cli::ended(cli::run({"evolve", "tool", "-w", example, "checkout"}), 0));
  EXPECT_TRUE(has(read_file(example + "/family/kernel.cuh"), "prefetch"));
}

TEST_F(Workspaces, TheNumberOfAMissingTryIsNeverReused) {
  for (const char* line : {"// takes 9 us", "// takes 8 us", "// takes 11 us"}) submit(line);
  use("checkout");
  fs::copy(toolbox.workspace, folder / "whole", fs::copy_options::recursive);
  for (const int lost : {1, 2, 3}) {
    toolbox.workspace = folder / formatted("without-{}", lost);
    fs::copy(folder / "whole", toolbox.workspace, fs::copy_options::recursive);
    fs::remove(toolbox.workspace / formatted("tries/000{}.json", lost));
    EXPECT_TRUE(has(use("lineage"), formatted("try {}: missing", lost)));
    EXPECT_TRUE(has(submit("// takes 5 us"), "try 4 "));
    for (const int id : {1, 2, 3, 4}) EXPECT_EQ(toolbox.call("lineage", {{"try", id}}).failed, id == lost);
    EXPECT_TRUE(has(briefing(workspace(), 20'000), "+// takes 5 us"));
    EXPECT_TRUE(has(training_examples(workspace()), "\"try\":4"));

    fs::copy(folder / "whole/tries", toolbox.workspace / "tries",
             fs::copy_options::recursive | fs::copy_options::skip_existing);
    EXPECT_EQ(workspace().best().id, 4);
  }
}

TEST_F(Workspaces, NoLinkLeadsAWriteOutside) {
  submit("// takes 9 us");
  folder.write("workspace/family/other.h", "// precious\n");
  for (const char* file :
       {"run.json", "transcript.jsonl", "held-out/0001.json", "lineage.git/refs/heads/main"})
    folder.write(fs::path("workspace") / file, "precious");
  for (const char* name : {"family", "checked-out", "tries", "tries/0001.json", "held-out", "run.json",
                           "transcript.jsonl", "lineage.git", "lineage.git/refs"}) {
    const fs::path inside = toolbox.workspace / name;
    fs::rename(inside, folder / "outside");
    fs::create_symlink(folder / "outside", inside);
    EXPECT_TRUE(cli::ended(cli::run({"evolve", "tool", "-w", toolbox.workspace, "checkout", "try=0"}), 2,
                           inside.string() + " is a link"));
    fs::remove(inside);
    fs::rename(folder / "outside", inside);
  }
  EXPECT_TRUE(workspace().working_copy().contains("other.h"));
  EXPECT_EQ(read_file(toolbox.workspace / "checked-out"), "1\n");
}

TEST_F(Workspaces, AReceivedRepositoryRunsNoHookAndKeepsItsTags) {
  if (const std::string why = workspace().mirror_to_git(); has(why, "not installed")) GTEST_SKIP() << why;
  const fs::path hook = folder.write("workspace/lineage.git/hooks/reference-transaction",
                                     formatted("#!/bin/sh\n: >'{}'\n", (folder / "ran").string()));
  fs::permissions(hook, fs::perms::owner_all);
  const fs::path tag = folder.write("workspace/lineage.git/refs/tags/mine",
                                    read_file(toolbox.workspace / "lineage.git/refs/heads/main"));
  submit("// takes 9 us");
  EXPECT_FALSE(fs::exists(folder / "ran"));
  EXPECT_NE(read_file(tag), read_file(toolbox.workspace / "lineage.git/refs/heads/main"));
}

TEST_F(Workspaces, InitIsAllOrNothingAtAnyKill) {
  const Task task = workspace().task();
  const FamilyFiles files = workspace().best().files;
  fs::create_directory(folder / "new");
  const auto check = [&](const fs::path& copy) {
    try {
      const Workspace whole(copy);
    } catch (const Error&) {
      Workspace::create(copy, task, files);
    }
    const Workspace opened(copy);
    EXPECT_EQ(opened.best().files, files);
    EXPECT_EQ(read_family_files(copy / "family"), files);
  };
  const auto init = [&] { Workspace::create(folder / "new", task, files); };
  EXPECT_GT(for_each_crash(folder / "new", init, check), 5);
}

class Notes : public Stage {
 protected:
  cli::Result evolve(cli::Words words) const {
    words.insert(words.begin(), "evolve");
    words.insert(words.end(), {"-w", folder / "mine"});
    return cli::run(words);
  }
  cli::Result init(cli::Words words) const {
    words.insert(words.begin(),
                 {"init", "64x64x64", "--gpu", "h100", "--family", source_path("examples/family")});
    return evolve(words);
  }
  std::string search(const std::string& text) const { return evolve({"tool", "search", "text=" + text}).out; }
};

TEST_F(Notes, ComeOnlyFromFoldersThatThisUserNamed) {
  const std::string diary = folder.write("private/diary.txt", "The password is swordfish.\n").parent_path();
  ASSERT_TRUE(cli::ended(init({"--notes", folder / "papers"}), 0));
  EXPECT_TRUE(has(search("should be square"), "notes/papers/tiling.md"));

  Task received = read_record<Task>(folder / "mine/workspace.json");
  received.notes = {diary};
  write_record(folder / "mine/workspace.json", received);
  const cli::Result searched = evolve({"tool", "search", "text=password"});
  EXPECT_FALSE(has(searched.out, "swordfish"));
  EXPECT_TRUE(cli::ended(searched, 0, "evolve notes"));

  EXPECT_TRUE(cli::ended(evolve({"notes", diary}), 0));
  EXPECT_TRUE(has(search("password"), "swordfish"));
  const ScopedVariable another_user("XDG_CACHE_HOME", folder / "cache");
  EXPECT_FALSE(has(search("password"), "swordfish"));
}

TEST_F(Notes, AreReadOrNamedWithTheCause) {
  using namespace std::string_literals;
  folder.write("papers/wide.txt", "\xff\xfez\0e\0b\0r\0a\0\xb5\0\r\0\n\0"s);
  folder.write("papers/long.txt", std::string(9 << 20, '-') + "\nthe long zebra\n");
  folder.write("other/papers/wide.txt", "another zebra\n");
  folder.write("papers/paper.pdf", "%PDF-1.4\nzebra");
  folder.write("papers/figure.png", std::string(2000, 'x') + '\0');
  fs::create_symlink(folder / "other", folder / "papers/link");

  const cli::Result made = init({"--notes", folder / "papers", "--notes", folder / "other/papers"});
  for (const char* cause : {"paper.pdf: it is a PDF", "figure.png: it is not text", "link: it is a link"})
    EXPECT_TRUE(cli::ended(made, 0, cause));
  const std::string found = search("zebra");
  for (const char* line : {"wide.txt:1: zebraµ\n", "long.txt:2: the long zebra", "another zebra", "3 of 3"})
    EXPECT_TRUE(has(found, line));

  fs::remove_all(folder / "papers");
  EXPECT_TRUE(cli::ended(evolve({"tool", "list"}), 0, "papers: No such file"));
}

}  // namespace
}  // namespace tilehound::evolve
