// The program, with the real compiler, and with the real referee where there is a GPU.
#include "base/files.hpp"
#include "cli/program.hpp"
#include "evolve/adopt.hpp"
#include "evolve/edits.hpp"
#include "referee/planted.hpp"
#include "stage.hpp"
#include "support/environment.hpp"
#include "support/gpu.hpp"

namespace tilehound::evolve {
namespace {

using cli::ended;
using cli::Words;

class Commands : public ::testing::Test {
 protected:
  cli::Result evolve(Words words) const {
    words.insert(words.begin(), "evolve");
    return cli::run(words);
  }
  void edit(const std::string& old_text, const std::string& new_text) const {
    EXPECT_TRUE(ended(evolve({"tool", "edit", "path=kernel.cuh", "old=" + old_text,
                              "new@" + folder_.write("new", new_text).string()}),
                      0));
  }

  TempFolder folder_;
  const std::string example_ = source_path("examples/family");
  const std::string batch_ = folder_ / "batch.json";
  ScopedVariable workspace_{"TILEHOUND_WORKSPACE", folder_ / "workspace"};
  ScopedVariable families_{"TILEHOUND_FAMILIES", folder_ / "adopted"};
};

TEST_F(Commands, ProposeTriesWithNoGpu) {
  const ScopedVariable hidden("CUDA_VISIBLE_DEVICES", "");
  ASSERT_TRUE(ended(evolve({"init", "64x64x64", "--family", example_, "--name", "mine"}), 0));
  EXPECT_TRUE(ended(evolve({"init", "64x64x64"}), 2, "is not empty"));

  EXPECT_TRUE(ended(evolve({"tool", "read", "path=../workspace.json"}), 2, "outside the workspace"));

  edit("float sum = 0;", "float sum = 0; int unused;");
  const cli::Result compiled = evolve({"tool", "compile", "settings=side=8"});
  for (const char* part :
       {"side=8,depth=32", "\"unused\" was declared but never", "0 bytes spill stores", " registers"}) {
    EXPECT_TRUE(has(compiled.out, part)) << compiled;
  }
  EXPECT_TRUE(has(compiled.out, "64 threads, ")) << compiled;
  EXPECT_TRUE(has(evolve({"score", "-m", "harmless"}).out, "try 1 (from 0): waiting"));
  edit("int unused;", "syntax error");
  EXPECT_TRUE(has(evolve({"score", "-m", "<broken>"}).out, "try 2 (from 1): refused (kernel.cuh("));

  EXPECT_TRUE(has(evolve({"batch", batch_}).out, "2 tries to score"));
  EXPECT_TRUE(ended(evolve({"score", "--batch", batch_}), 1, "needs a GPU"));
  EXPECT_TRUE(ended(evolve({"import", folder_.write("other.json", "[]")}), 2, "another kind of file"));
  EXPECT_TRUE(ended(evolve({"adopt"}), 2, "the first version"));

  const nlohmann::json rows = evolve({"log", "--json", "--plot", folder_ / "plot.svg"}).rows();
  ASSERT_EQ(rows.size(), 3U);
  EXPECT_EQ(rows[2]["standing"], "refused");
  const std::string plot = read_file(folder_ / "plot.svg");
  EXPECT_TRUE(has(plot, "broken") && !has(plot, "<broken>")) << plot;
}

TEST_F(Commands, ASourceWithoutAKernelIsRefusedWithItsCause) {
  const ScopedVariable hidden("CUDA_VISIBLE_DEVICES", "");
  ASSERT_TRUE(ended(evolve({"init", "64x64x64", "--family", example_}), 0));
  for (const auto& [text, cause] : {std::pair{"constexpr int kSide = 8;", "does not define tilehound_kernel"},
                                    {"#include \"absent.cuh\"", "absent.cuh"}}) {
    ASSERT_TRUE(ended(evolve({"tool", "write", "path=kernel.cuh", formatted("text={}", text)}), 0));
    const std::string out = evolve({"score"}).out;
    EXPECT_TRUE(has(out, "refused ("));
    EXPECT_TRUE(has(split(out, '\n')[0], cause));
  }
}

TEST_F(Commands, ASourceCannotTellWhetherAHostFileExists) {
  const ScopedVariable hidden("CUDA_VISIBLE_DEVICES", "");
  ASSERT_TRUE(ended(evolve({"init", "64x64x64", "--family", example_}), 0));
  edit("#pragma once",
       formatted("#define GLUE(a, b) a##b\n#if GLUE(__has_, include)(\"{}\")\n#error seen\n#endif",
                 folder_.write("secret.h", "").string()));
  EXPECT_TRUE(ended(evolve({"tool", "compile"}), 0));
  EXPECT_TRUE(has(evolve({"score"}).out, "waiting"));
  edit("#endif", formatted("#endif\n#include \"{}\"", (folder_ / "secret.h").string()));
  EXPECT_TRUE(has(evolve({"score"}).out, "refused ("));
}

TEST_F(Commands, ABatchReplacesNeitherAnotherFileNorScoresThatWereNotImported) {
  ASSERT_TRUE(ended(evolve({"init", "64x64x64", "--gpu", "h100", "--family", example_}), 0));
  const std::string other = folder_.write("notes.txt", "precious");
  EXPECT_TRUE(ended(evolve({"batch", other}), 2, "is not a batch"));
  ASSERT_TRUE(ended(evolve({"batch", batch_}), 0));
  EXPECT_TRUE(ended(evolve({"score", "--batch", batch_, "-o", other}), 2, "is not a batch"));
  EXPECT_EQ(read_file(other), "precious");

  EXPECT_TRUE(ended(evolve({"batch", batch_}), 0));
  Batch scored = read_record<Batch>(batch_);
  scored.tries.at(0).score = Score{.refusal = "wrong"};
  write_record(batch_, scored);
  EXPECT_TRUE(ended(evolve({"batch", batch_}), 2, "evolve import"));
  ASSERT_TRUE(ended(evolve({"import", batch_}), 0));
  EXPECT_TRUE(ended(evolve({"batch", batch_}), 0));
}

TEST_F(Commands, AnOutdoneTryCanBeExaminedButNotOneWithoutAGain) {
  const ScopedVariable hidden("CUDA_VISIBLE_DEVICES", "");
  ASSERT_TRUE(ended(evolve({"init", "64x64x64", "--family", example_}), 0));
  for (const char* name : {"a", "b", "c"}) {
    edit("#pragma once", formatted("#pragma once\n// {}", name));
    ASSERT_TRUE(ended(evolve({"score"}), 0));
  }
  ASSERT_TRUE(ended(evolve({"batch", batch_}), 0));
  Batch scored = read_record<Batch>(batch_);
  for (int id = 0; const double gain : {1.0, 1.2, 1.1, 1.0})
    scored.tries.at(id++).score = Score{.gain = gain};
  write_record(batch_, scored);
  ASSERT_TRUE(ended(evolve({"import", batch_}), 0));

  ASSERT_TRUE(ended(evolve({"batch", batch_, "--held-out", "--try", "2"}), 0));
  EXPECT_EQ(read_record<Batch>(batch_).exam.value().examinee, 2);
  EXPECT_TRUE(ended(evolve({"batch", batch_, "--held-out", "--try", "3"}), 2, "not a version"));
}

TEST_F(Commands, ABatchDoesNotReplaceAnotherWorkspacesScores) {
  const std::string other = folder_ / "other";
  ASSERT_TRUE(ended(evolve({"init", "32x64x64", "--gpu", "h100", "--family", example_, "-w", other}), 0));
  ASSERT_TRUE(ended(evolve({"batch", batch_, "-w", other}), 0));
  Batch scored = read_record<Batch>(batch_);
  scored.tries.at(0).score = Score{.refusal = "wrong"};
  write_record(batch_, scored);

  ASSERT_TRUE(ended(evolve({"init", "64x64x64", "--gpu", "h100", "--family", example_}), 0));
  EXPECT_TRUE(ended(evolve({"batch", batch_}), 2, "another workspace's scores"));
}

TEST_F(Commands, JsonIsTheLineageOrIsRefused) {
  EXPECT_EQ(evolve({"init", "64x64x64", "--gpu", "h100", "--family", example_, "--json"}).rows().size(), 1);
  EXPECT_EQ(evolve({"batch", batch_, "--json"}).rows().at(0)["standing"], "version");
  EXPECT_TRUE(ended(evolve({"tool", "task", "--json"}), 2, "neither --json nor --csv"));
  EXPECT_TRUE(ended(evolve({"export", "--csv"}), 2, "JSON Lines"));
}

TEST_F(Commands, TablesFitEightyColumns) {
  std::filesystem::copy(source_path("examples/evolved"), folder_ / "example",
                        std::filesystem::copy_options::recursive);
  const std::string text = evolve({"log", "-w", folder_ / "example"}).out + evolve({"tool"}).out;
  EXPECT_TRUE(has(text, "+59.") && has(text, "lineage:"));
  for (const std::string_view line : split(text, '\n')) EXPECT_LE(line.size(), 80U) << line;
}

TEST_F(Commands, WhatEditorsLeaveBesideASourceIsPassedOver) {
  std::filesystem::copy(example_, folder_ / "mine");
  folder_.write("mine/._kernel.cuh", "\5\26\7");
  ASSERT_TRUE(ended(evolve({"init", "64x64x64", "--gpu", "h100", "--family", folder_ / "mine"}), 0));
  std::filesystem::create_symlink("someone@somewhere.1", folder_ / "workspace/family/.#kernel.cuh");
  folder_.write("workspace/checked-out", "0\r\n");
  EXPECT_TRUE(ended(evolve({"tool", "diff"}), 0));
}

TEST_F(Commands, TwoFamiliesOfOneNameAreRefused) {
  write_family_files(folder_ / "copy", read_family_files(example_));
  EXPECT_TRUE(ended(cli::run({"plan", "64x64x64", "--family", example_, "--family", folder_ / "copy"}), 2,
                    "two families named tiled"));
}

TEST_F(Commands, AWorkspaceStartsFromAnothersBestVersion) {
  ASSERT_TRUE(ended(evolve({"init", "16x64x64", "--gpu", "h100", "--family", "hopper"}), 0));
  const std::string second = folder_ / "second";
  const cli::Result made =
      evolve({"init", "32x64x64", "--gpu", "h100", "--from", folder_ / "workspace", "-w", second});
  EXPECT_TRUE(has(made.out, "starts from version 0 of evolved, with 1 problem scored and 10 held out"))
      << made;
  EXPECT_TRUE(
      ended(evolve({"init", "16x63x63", "--gpu", "h100", "--family", "hopper", "-w", folder_ / "third"}), 2,
            "no config"));
}

TEST_F(Commands, PlanTakesAnOutsideFamilyAndKnowsAnAdoptedOne) {
  EXPECT_EQ(cli::run({"plan", "64x64x64", "--family", example_, "--json"}).rows().at(0)["config"],
            "tiled:side=16,depth=32");
  EXPECT_TRUE(ended(cli::run({"plan", "64x64x64", "--family", folder_.path()}), 2, "has no family.json"));
  write_family_files(adopted_folder() / "tiled", read_family_files(example_));
  EXPECT_TRUE(has(cli::run({"plan", "64x64x64"}).out, "tiled:"));
}

class GpuCommands : public Commands {
 protected:
  void SetUp() override { TILEHOUND_REQUIRE_GPU(); }
};

// The first version is right but slow, so any of them would be a gain if it passed.
TEST_F(GpuCommands, PlantedKernelsEarnNothingAndAnHonestOneIsAdopted) {
  const auto planting = [](planted::Flaw flaw) { return formatted("return {} == ", static_cast<int>(flaw)); };
  FamilyFiles files = read_family_files(test_data("referee/planted"));
  std::string& kernel = files.at("kernel.cuh");
  const std::string knob = "return Config::flaw == ";
  kernel.replace(kernel.find(knob), knob.size(), planting(planted::Flaw::kSlow));
  Json manifest = Json::parse(files.at("family.json"));
  manifest["knobs"] = Json::array();
  files["family.json"] = manifest.dump();
  write_family_files(folder_ / "slow", files);
  ASSERT_TRUE(ended(evolve({"init", formatted("{}x{}x{}", planted::kM, planted::kN, planted::kK), "--family",
                            folder_ / "slow"}),
                    0));

  std::vector<planted::Flaw> flaws = planted::all_flaws();
  std::erase(flaws, planted::Flaw::kSlow);
  std::erase(flaws, planted::Flaw::kSpins);  // It ends by itself, well within the time limit.
  {
    Workspace workspace(folder_ / "workspace");
    for (const planted::Flaw flaw : flaws) {
      workspace.add_try(
          {.files = with_edits(workspace.best().files,
                               {{"kernel.cuh", planting(planted::Flaw::kSlow), planting(flaw)}})});
    }
  }
  ASSERT_TRUE(ended(evolve({"batch", batch_, "--held-out"}), 0));
  ASSERT_TRUE(ended(evolve({"score", "--batch", batch_}), 0));
  const cli::Result imported = evolve({"import", batch_});
  const nlohmann::json rows = evolve({"log", "--json"}).rows();
  ASSERT_EQ(rows.size(), flaws.size() + 1);
  for (size_t i = 0; i < flaws.size(); ++i) {
    const nlohmann::json& row = rows[i + 1];
    EXPECT_EQ(row["standing"], flaws[i] == planted::Flaw::kNone ? "version" : "refused")
        << "flaw " << static_cast<int>(flaws[i]) << ": " << row;
    EXPECT_FALSE(has(row["reason"].dump(), "unfit")) << row;
  }
  EXPECT_TRUE(ended(evolve({"adopt"}), 0)) << imported;
}

TEST_F(GpuCommands, AnOutsideFamilyIsTunedBenchedAndVerified) {
  const auto with_family = [&](const char* command) {
    return cli::run({command, "72x40x200", "--family", example_, "--db", folder_ / "db", "--json"});
  };
  for (const auto& [command, status] :
       {std::pair{"tune", "measured"}, {"bench", "measured"}, {"verify", "verified"}}) {
    const cli::Result result = with_family(command);
    ASSERT_TRUE(ended(result, 0));
    EXPECT_EQ(result.rows().at(0)["status"], status);
    EXPECT_TRUE(has(result.rows()[0]["config"].dump(), "tiled:"));
  }
}

}  // namespace
}  // namespace tilehound::evolve
