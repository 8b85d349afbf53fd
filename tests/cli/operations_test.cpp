// Every registered operation goes through every command. A new one fails here until it has a row in
// kExamples, a guide, a folder in standalone/templates and a page among evolve's notes.
#include <future>
#include <set>

#include "base/files.hpp"
#include "evolve/external.hpp"
#include "evolve/notes.hpp"
#include "ops/operation.hpp"
#include "program.hpp"
#include "support/fake_gpu.hpp"
#include "support/gpu.hpp"

namespace tilehound::cli {
namespace {

// Small ones. The GEMM's weights are packed, because a stand-in GPU has no cuBLAS.
const std::map<std::string_view, std::string> kExamples{
    {"gemm", "gemm:m=16,n=256,k=512,dtype=bf16,weights=int4_zeros"},
    {"attention", "attention:batch=2,heads=4,kv_heads=2,q=1,kv=300,d=64,page=16"},
    {"attention_backward", "attention_backward:heads=2,q=300,d=64,causal"},
    {"cross_entropy", "cross_entropy:rows=40,classes=9000"},
    {"decode", "decode:tokens=16,hidden=256,intermediate=512,heads=4,d=64,layers=2"},
    {"moe", "moe:tokens=4,experts=8,top=2,hidden=256,intermediate=128"},
    {"route", "route:tokens=20,experts=64,top=4,groups=4,top_groups=2,sigmoid"},
    {"weight_gradient", "weight_gradient:rows=300,groups=4,height=256,width=128"}};

std::vector<std::string> operation_names() {
  return mapped(operations(), [](const Operation* each) { return std::string(each->name); });
}

std::string emitted(const std::string& problem, const std::filesystem::path& place) {
  EXPECT_TRUE(ended(run({"emit", problem, "-o", place}), 0));
  return place;
}

class EveryOperation : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    ASSERT_TRUE(kExamples.contains(GetParam())) << "add a problem of " << GetParam() << " to kExamples";
    problem = kExamples.at(GetParam());
  }

  static nlohmann::json only_row(Words words) {
    words.emplace_back("--json");
    const Result result = run(words);
    EXPECT_TRUE(ended(result, 0));
    EXPECT_EQ(result.rows().size(), 1);
    return result.rows().at(0);
  }

  std::string problem;
  TempFolder folder;
  const ScopedVariable no_gpu{"CUDA_VISIBLE_DEVICES", ""};
  const ScopedVariable database{"TILEHOUND_DB", folder / "results.db"};
};

TEST_P(EveryOperation, ReadsBackFromItsOwnCsvAndJson) {
  const nlohmann::json row = only_row({"shapes", problem});
  EXPECT_EQ(row.at("op"), GetParam());
  for (const char* format : {"--csv", "--json"}) {
    for (const char* command : {"shapes", "plan"})
      EXPECT_EQ(only_row({"shapes", folder.write("rows", run({command, problem, format}).out)}), row)
          << format;
  }
}

TEST_P(EveryOperation, QuotesABadValueOfEachField) {
  const Record record = parse_record(problem);
  std::string lines;
  Words expected;
  for (const Field& field : find_operation(GetParam()).fields) {
    const std::string value = field.kind == Field::kSize ? formatted("-{}", 70 + expected.size())
                                                         : formatted("zz{}", expected.size());
    lines += formatted("{}:{}={}", record.name, field.name, value);
    for (const std::string_view given : split(record.rest, ',')) {
      if (split(given, '=')[0] != field.name) lines += formatted(",{}", given);
    }
    lines += "\n";
    expected.push_back(value);
  }
  const Result result = run({"shapes", folder.write("bad.txt", lines)});
  for (const std::string& value : expected) EXPECT_TRUE(ended(result, 2, value));
}

TEST_P(EveryOperation, IsPlannedExplainedAndEmittedWithoutAGpu) {
  const nlohmann::json first = only_row({"plan", problem, "--top", "1"});
  const nlohmann::json facts = only_row({"explain", problem});
  EXPECT_EQ(facts.at("config"), first.at("config"));
  EXPECT_TRUE(facts.at("threads") >= 32 && facts.at("registers") > 0 && facts.at("work").is_string())
      << facts;
  EXPECT_GE(facts.at("predicted_us"), facts.at("limit_us"));

  const nlohmann::json ladder = run({"explain", problem, "--ladder", "--json"}).rows();
  EXPECT_GE(ladder.size(), 2);
  EXPECT_EQ(ladder.back().at("predicted_us"), facts.at("predicted_us"));

  const nlohmann::json tuned =
      only_row({"tune", problem, "--candidates", "1", "--report", folder / "report.html"});
  EXPECT_EQ(tuned.at("status"), "predicted");
  EXPECT_TRUE(contains(read_file(folder / "report.html"), first.at("config").get<std::string>()));

  EXPECT_TRUE(contains(read_file(emitted(problem, folder / "out") + "/kernel.cu"),
                       first.at("config").get<std::string>()));
}

TEST_P(EveryOperation, IsTunedVerifiedBenchedAndPackedOnAStandInGpu) {
  const ScopedVariable visible("CUDA_VISIBLE_DEVICES", "0");
  const ScopedVariable driver = put_fake_gpu_on_path();
  const nlohmann::json tuned = only_row({"tune", problem, "--candidates", "1", "--mode", "offline"});
  EXPECT_EQ(only_row({"verify"}).at("status"), "verified");
  EXPECT_EQ(only_row({"bench", problem, "--mode", "offline"}).at("kernel"), "winner");
  ASSERT_TRUE(ended(run({"db", "export", folder / "pack"}), 0));
  EXPECT_EQ(only_row({"db", "list", problem, "--db", folder / "pack"}).at("config"), tuned.at("config"));
}

TEST_P(EveryOperation, GivesAnAgentItsSourceContractAndNotes) {
  const ScopedVariable workspace("TILEHOUND_WORKSPACE", folder / "workspace");
  ASSERT_TRUE(ended(run({"evolve", "init", problem}), 0));
  const std::string contract = GetParam() + "/launch.h";
  EXPECT_TRUE(contains(run({"evolve", "tool", "task"}).out, contract));
  EXPECT_TRUE(contains(run({"evolve", "tool", "list"}).out, contract));
  EXPECT_TRUE(contains(run({"evolve", "tool", "read", "path=" + contract}).out, "tilehound_kernel"));
  EXPECT_FALSE(evolve::notes_on(GetParam()).empty()) << "no page in cmake/notes.cmake speaks of it";
  EXPECT_EQ(
      run({"evolve", "tool", "edit", "path=kernel.cuh", "old=#pragma once", "new=#pragma once // mine"}).out,
      "Made 1 edit.\n");
  EXPECT_TRUE(contains(run({"evolve", "batch", folder / "batch.json"}).out, "1 try to score"));
}

INSTANTIATE_TEST_SUITE_P(Registry, EveryOperation, ::testing::ValuesIn(operation_names()),
                         [](const auto& each) { return each.param; });

// nvcc refuses some device code that NVRTC takes, such as a call on a constant of the host's.
TEST(EmittedKernels, AreAcceptedByNvcc) {
  const ScopedVariable no_gpu("CUDA_VISIBLE_DEVICES", "");
  if (!is_installed("nvcc")) GTEST_SKIP() << "needs nvcc";
  const TempFolder folder;
  for (const auto& [name, problem] : kExamples) {
    const std::filesystem::path place = emitted(problem, folder / std::string(name));
    EXPECT_NO_THROW(
        evolve::output_of({"nvcc", "-std=c++20", "--expt-relaxed-constexpr", "-arch=compute_90a", "-ptx",
                           "-I" + place.string(), place / "kernel.cu", "-o", place / "kernel.ptx"}))
        << problem;
  }
}

// All in one unit, which is quick.
TEST(EmittedHostCode, NeedsNothingButItsStandInsAndTheCudaRuntime) {
  const ScopedVariable no_gpu("CUDA_VISIBLE_DEVICES", "");
  const TempFolder folder;
  Words command{"nvcc", "-std=c++20",     "-shared", "-Xcompiler=-fPIC", "-Xlinker=--no-undefined",
                "-o",   folder / "all.so"};
  if (!is_installed("nvcc")) GTEST_SKIP() << "needs nvcc";
  std::set<std::string> includes;
  for (const auto& [name, problem] : kExamples) {
    const std::filesystem::path place = emitted(problem, folder / std::string(name));
    if (!exists(place / "referee.cpp")) continue;
    command.push_back("-I" + place.string());
    const std::string roots = read_file(place / "launcher.cpp") + read_file(place / "referee.cpp");
    for (const std::string_view line : split(roots, '\n')) includes.emplace(line);
  }
  command.push_back(folder.write("all.cpp", join(includes, "\n")));
  EXPECT_NO_THROW(evolve::output_of(command));
}

TEST(GpuEmittedExamples, OfEveryOperationAndKindOfWeightAreRight) {
  TILEHOUND_REQUIRE_GPU();
  if (!is_installed("nvcc")) GTEST_SKIP() << "needs nvcc";
  Words problems{"gemm:m=40,n=256,k=512,dtype=bf16,weights=nvfp4",
                 "gemm:m=40,n=256,k=512,dtype=bf16,weights=lossless", "gemm:m=200,n=256,k=512,weights=2:4",
                 "gemm:m=16,n=256,k=512,dtype=e4m3,scales=dynamic",
                 "gemm:m=200,n=256,k=512,dtype=tf32,layout=nn"};
  for (const auto& [name, problem] : kExamples) problems.push_back(problem);
  const TempFolder folder;
  const ScopedVariable database("TILEHOUND_DB", folder / "results.db");
  std::vector<std::future<std::string>> outputs;
  for (const std::string& problem : problems) {
    outputs.push_back(
        std::async(std::launch::async, [&problem, place = folder / std::to_string(outputs.size())] {
          try {
            evolve::output_of({"make", "-C", emitted(problem, place)});
            return evolve::output_of({"env", place / "example"});
          } catch (const Error& error) {
            return std::string(error.what());
          }
        }));
  }
  for (size_t i = 0; i < problems.size(); ++i) {
    const std::string output = outputs[i].get();
    EXPECT_TRUE(output.starts_with("right")) << problems[i] << ": " << output;
  }
}

}  // namespace
}  // namespace tilehound::cli
