#include "base/files.hpp"
#include "evolve/containment.hpp"
#include "evolve/edits.hpp"
#include "evolve/inspection.hpp"
#include "evolve/redact.hpp"
#include "evolve/sass.hpp"
#include "stage.hpp"
#include "support/errors.hpp"

namespace tilehound::evolve {
namespace {

using Tools = Stage;

TEST_F(Tools, ReadAndSearchTheFamilyTheHeadersAndTheNotes) {
  EXPECT_EQ(use("read", {{"path", "kernel.cuh"}}), "1\t// takes 10 us\n");
  EXPECT_TRUE(has(use("read", {{"path", "ptx/barrier.cuh"}, {"from", "2"}, {"lines", 1}}),
                  "2\t#pragma once\n[there are"));
  EXPECT_TRUE(
      has(use("search", {{"text", "SQUARE"}, {"under", "notes/papers"}}), "notes/papers/tiling.md:1: Tiles"));
  EXPECT_TRUE(has(use("search", {{"text", "setmaxnreg"}}), "notes/hopper.md"));
  EXPECT_TRUE(has(use("list"), "The family:\n  family.json"));
}

TEST_F(Tools, RefuseEveryPathOutsideTheWorkspace) {
  const std::filesystem::path outside = folder.write("outside.h", "private\n");
  for (const std::string& path :
       {outside.string(), std::string("../../outside.h"), std::string("a/../../../outside.h"),
        std::string("notes/papers/../outside.h"), std::string("../workspace.json"), std::string("")}) {
    for (const Answer& answer :
         {toolbox.call("read", {{"path", path}}), toolbox.call("write", {{"path", path}, {"text", "x"}}),
          toolbox.call("edit", {{"path", path}, {"old", "private"}, {"new", "x"}})}) {
      EXPECT_TRUE(answer.failed && has(answer.text, "outside the workspace")) << path << ": " << answer.text;
    }
  }
  EXPECT_TRUE(toolbox.call("write", {{"path", "run.sh"}, {"text", "x"}}).failed);
  EXPECT_TRUE(toolbox.call("write", {{"path", "kernel.cuh/inner.h"}, {"text", "x"}}).failed);

  std::filesystem::create_symlink(outside, folder / "papers/link.md");
  EXPECT_FALSE(has(use("search", {{"text", "private"}, {"under", "notes/papers"}}), "link.md"));
  std::filesystem::create_symlink(outside, toolbox.workspace / "family/link.h");
  EXPECT_TRUE(has(toolbox.call("write", {{"path", "link.h"}, {"text", "x"}}).text, "is a link"));
  EXPECT_EQ(read_file(outside), "private\n");
}

TEST_F(Tools, NameWhatIsWrongWithACall) {
  const std::pair<Answer, const char*> cases[] = {
      {toolbox.call("shell", {}), "there is no tool \"shell\""},
      {toolbox.call("read", {}), "read needs path"},
      {toolbox.call("read", Json::array({1})), "must be a JSON object"},
      {toolbox.call("read", {{"path", 3}}), "path must be a string"},
      {toolbox.call("read", {{"path", "kernel.cuh"}, {"from", 1.5}}), "expected a whole number"},
      {toolbox.call("list", {{"all", 1}}), "no parameter \"all\""},
      {toolbox.call("checkout", {{"try", 5}}), "there is no try 5"},
      {toolbox.call("compile", {{"problem", 3}}), "expected 1 to 2"},
      {toolbox.call("edit", {{"path", "kernel.cuh"}, {"old", "/"}, {"new", ""}}), "more than once"},
      {toolbox.call("patch", {{"edits", "kernel.cuh\n<<<<<<< SEARCH\nx\n"}}), "lacks its"}};
  for (const auto& [answer, message] : cases)
    EXPECT_TRUE(answer.failed && has(answer.text, message)) << answer.text;
}

TEST_F(Tools, APatchIsMadeWholeOrNotAtAll) {
  const std::string fits = to_string(
      {{"kernel.cuh", kFirstLine, "// new\n"}, {"ptx/grid.cuh", "#pragma once\n", "#pragma once\n// own\n"}});
  EXPECT_TRUE(has(toolbox.call("patch", {{"edits", fits + to_string({{"kernel.cuh", "absent", ""}})}}).text,
                  "edit 3 of 3"));
  EXPECT_TRUE(has(use("diff"), "the same as try 0"));
  use("patch", {{"edits", "Here it is:\n```\n" + fits + "```\n"}});
  EXPECT_TRUE(has(use("diff"), "@@ kernel.cuh\n-// takes 10 us\n+// new\n@@ ptx/grid.cuh"));
  use("checkout");
  EXPECT_FALSE(workspace().working_copy().contains("ptx/grid.cuh"));
  std::filesystem::remove(toolbox.workspace / "family/kernel.cuh");
  EXPECT_EQ(use("diff"), "@@ kernel.cuh\n-// takes 10 us\n");
}

TEST_F(Tools, TakeABlockThatEndsWithinALineAndWarnOfEditsInVain) {
  use("patch", {{"edits", to_string({{"kernel.cuh", "// takes\n", "// first\n// takes\n"}})}});
  EXPECT_EQ(workspace().working_copy().at("kernel.cuh"), "// first\n// takes 10 us\n");
  EXPECT_TRUE(has(use("write", {{"path", "spare.cuh"}, {"text", "\n"}}), "does not include spare.cuh"));
  EXPECT_FALSE(has(use("write", {{"path", "kernel.cuh"}, {"text", "#include \"spare.cuh\"\n"}}), "spare"));
  EXPECT_TRUE(has(use("write", {{"path", "family.json"}, {"text", "{"}}), "will be refused"));
  EXPECT_EQ(use("read", {{"path", "family.json"}}), "1\t{\n");
}

TEST_F(Tools, ShowACopiedFamilyOnceAndOtherFamiliesOnRequest) {
  workspace().set_working_copy(renamed(copy_of(find_family("simt")), "evolved"));
  const std::string found = use("search", {{"text", "namespace tilehound::simt {"}});
  EXPECT_TRUE(has(found, "loader.cuh:"));
  EXPECT_FALSE(has(found, "gemm/simt/"));
  EXPECT_FALSE(has(use("list"), "gemm/hopper/kernel.cuh"));
  EXPECT_TRUE(has(use("list", {{"under", "gemm/hopper/"}}), "gemm/hopper/kernel.cuh"));
}

TEST_F(Tools, MergeNeighbouringEditsAndMarkThoseOfOneLine) {
  const auto source = [&] { return workspace().working_copy().at("kernel.cuh"); };
  const auto write = [&](const char* text) { use("write", {{"path", "kernel.cuh"}, {"text", text}}); };
  remove_gpu();
  write("// first\n// takes 10 us\n");
  use("score", {{"note", "a line before"}});
  write("// takes 10 us\n// last\n");
  EXPECT_EQ(use("merge", {{"try", 1}}), "Merged try 1.\n");
  EXPECT_EQ(source(), "// first\n// takes 10 us\n// last\n");
  write("// other\n// takes 10 us\n");
  EXPECT_TRUE(has(use("merge", {{"try", 1}}), "the same lines of kernel.cuh"));
  EXPECT_EQ(source(), "<<<<<<< working copy\n// other\n=======\n// first\n>>>>>>> merged\n// takes 10 us\n");
}

// A loop in lines 3 to 39. The retry of its wait, after the kernel's end, also jumps backwards.
Sass loop_with_a_wait() {
  Sass sass{"tilehound_kernel:",
            "  MOV R1, UR99 ;",
            ".L_x_0:",
            "  SYNCS.PHASECHK P0, [UR4], R2 ;",
            "  @!P0 BRA `(.L_x_1) ;",
            ".L_x_2:",
            "  HGMMA.64x64x16 R24, gdesc[UR80], R24 ;"};
  sass.insert(sass.end(), 31, "  FFMA R57, R3, R4, R5 ;");
  sass.insert(sass.end(), {"  @P1 BRA `(.L_x_0) ;", "  EXIT ;", ".L_x_1:", "  SYNCS.PHASECHK P0, [UR4], R2 ;",
                           "  @!P0 BRA `(.L_x_1) ;", "  BRA `(.L_x_2) ;", "tilehound_finish:", "  EXIT ;"});
  return sass;
}

TEST(MachineCode, AnOutlineHasEachKernelAndItsTrueLoops) {
  EXPECT_EQ(outline(loop_with_a_wait()),
            "tilehound_kernel: lines 1 to 44\n"
            "  loop in lines 3 to 39, up to R57, of 35: 1 HGMMA, 31 FFMA, 2 BRA, 1 SYNCS\n"
            "tilehound_finish: lines 45 to 46\n");
}

TEST(MachineCode, ASkeletonCountsWhatLiesBetweenProductsAndBranches) {
  EXPECT_EQ(skeleton(loop_with_a_wait(), 7, 39),
            "7\t  HGMMA.64x64x16 R24, gdesc[UR80], R24 ;\n8\t    [31: 31 FFMA]\n39\t  @P1 BRA `(.L_x_0) ;\n");
}

TEST(CompileDigest, KeepsWhatMattersAndLeavesOutTheWarningsOfEmptyLoops) {
  EXPECT_EQ(compile_digest("ptxas info    : 0 bytes gmem\nptxas info    : (C7510) serialized\n"),
            " (C7510) serialized\n");
  EXPECT_EQ(compile_digest("a.cuh(8): warning #186-D: pointless\n  for (;;)\n  ^\n\nRemark: see\n\n"
                           "a.cuh(9): warning #177-D: unused\n  int x;\n"),
            "a.cuh(9): warning #177-D: unused\n  int x;\n");
}

TEST(Edits, LeadFromAnyFilesToAnyOthersAndSurviveTheirText) {
  std::mt19937 random(3);
  const auto random_text = [&] {
    std::string text;
    for (size_t line = random() % 30; line > 0; --line)
      text += std::array{"a\n", "@@ b\n", "\\ c\n", "\n"}[random() % 4];
    return text;
  };
  for (int i = 0; i < 40; ++i) {
    const FamilyFiles from{{"a.h", random_text()}};
    const FamilyFiles to{{"a.h", random_text()}, {"b.h", "new\n" + random_text()}};
    ASSERT_EQ(with_edits(from, parse_edits(to_string(edits_between(from, to)))), to);
    const FamilyFiles unended{{"a.h", random_text() + "end"}};
    ASSERT_EQ(with_edits(from, edits_between(from, unended)), unended);
    ASSERT_EQ(with_edits(unended, parse_edits(to_string(edits_between(unended, to)))), to);
  }
}

TEST(Redaction, FindsAnyKeyUnderAnyLayersOfJsonAndKeepsTheRest) {
  std::mt19937 random(5);
  for (int i = 0; i < 300; ++i) {
    std::string key = "sk";
    while (key.size() < 16) key += static_cast<char>('!' + random() % 94);
    key += "end";
    std::string text = "a \\ \"" + key + "\" b";
    const int layers = i % 4;
    for (int layer = 0; layer < layers; ++layer) {
      std::string quoted;
      for (const char c : text) {
        const std::string usual = Json(std::string(1, c)).dump();
        quoted += random() % 4 == 0 ? formatted("\\u{:04x}", static_cast<int>(c))
                                    : usual.substr(1, usual.size() - 2);
      }
      text = '"' + quoted + '"';
    }
    text = redacted(text, key);
    for (int layer = 0; layer < layers; ++layer) text = Json::parse(text).get<std::string>();
    ASSERT_EQ(text, "a \\ \"[key]\" b") << key;
  }
  EXPECT_EQ(redacted("100%41c0ffee", "41c0ffee"), "100%[key]");
}

TEST(Containment, AdmitsACopyOfEveryBuiltInFamily) {
  for (const Family* builtin : builtin_families()) {
    const Family copy = contained_family(renamed(copy_of(*builtin), "copy"));
    EXPECT_EQ(copy.base, builtin);
    EXPECT_EQ(copy.headers->files.size(), builtin->headers->files.size()) << builtin->name;
  }
}

}  // namespace
}  // namespace tilehound::evolve
