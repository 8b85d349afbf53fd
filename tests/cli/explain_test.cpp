// explain and emit.
#include <algorithm>
#include <future>

#include "base/error.hpp"
#include "base/files.hpp"
#include "db/database.hpp"
#include "evolve/external.hpp"
#include "jit/compiler.hpp"
#include "ops/problem.hpp"
#include "program.hpp"
#include "support/environment.hpp"
#include "support/gpu.hpp"

namespace tilehound::cli {
namespace {

using evolve::output_of;

constexpr const char* kSmallConfig = "portable:tile_m=32,tile_n=64,warps=4";

class Explaining : public ::testing::Test {
 protected:
  // At 8 µs, beside a baseline at 10.
  void store_winner(const std::string& objective, const std::string& text, bool current = true) const {
    const Config config = parse_config(text);
    store_text(objective, to_string(config), current ? config.family->headers->hash : "older");
  }
  void store_text(const std::string& objective, const std::string& config,
                  const std::string& source_hash) const {
    const jit::CubinPtr cubin = jit::make_cubin("never read");
    db::Database(path, db::Database::Access::kWrite)
        .set_winner(
            {{parse_problem("gemm:m=64,n=64,k=64")->text(), gpu::named_device("h100").name, objective},
             config,
             source_hash,
             cubin->hash,
             {8, 0.01, {{"lt_tuned", 10}}}},
            *cubin);
  }

  TempFolder folder;
  const std::filesystem::path path = folder / "test.db";
  ScopedVariable no_gpu{"CUDA_VISIBLE_DEVICES", ""};
  ScopedVariable database_variable{"TILEHOUND_DB", path};
};

TEST_F(Explaining, DescribesAGivenConfigAndMarksItsTimeAsPredicted) {
  const Result text = run({"explain", "64x64x64", "--config", kSmallConfig});
  ASSERT_TRUE(ended(text, 0));
  for (const Knob& knob : find_family("portable").knobs) EXPECT_TRUE(contains(text.out, knob.meaning));
  EXPECT_TRUE(contains(text.out, "us, predicted") && contains(text.out, "2 x 1 tiles of 32x64")) << text;

  const nlohmann::json row = run({"explain", "64x64x64", "--config", kSmallConfig, "--json"}).rows().at(0);
  EXPECT_EQ(row["threads"], 128);
  EXPECT_EQ(row["shared_bytes"], 3 * (32 + 64) * 32 * 2);
  EXPECT_TRUE(row["tilehound_us"].is_null() && row["predicted_us"] > row["limit_us"]) << row;
}

TEST_F(Explaining, AProblemWithoutAKernelDoesNotStopTheOthers) {
  for (Words command : {Words{"explain"}, Words{"emit", "-o", folder / "kernels"}}) {
    command.insert(command.end(), {"gemm:m=64,n=64,k=64,dtype=e4m3", "32x64x64", "--gpu", "a100", "--json"});
    const Result result = run(command);
    EXPECT_TRUE(ended(result, 1, "FP8 needs compute capability 9.0"));
    ASSERT_EQ(result.rows().size(), 1);
    EXPECT_EQ(result.rows().at(0)["m"], 32);
  }
}

TEST_F(Explaining, ProblemsThatDifferInASignGetAFolderEach) {
  const nlohmann::json rows =
      run({"emit", "gemm:m=64,n=64,k=64,epilogue=acc+1", "gemm:m=64,n=64,k=64,epilogue=acc-1", "--config",
           kSmallConfig, "-o", folder / "kernels", "--json"})
          .rows();
  EXPECT_NE(rows.at(0)["folder"], rows.at(1)["folder"]);
}

TEST_F(Explaining, PrefersTheWinnerOfTheModeAndDoesNotQuoteAnOlderSourcesTime) {
  store_winner("offline", kSmallConfig);
  nlohmann::json row = run({"explain", "64x64x64", "--json"}).rows().at(0);
  EXPECT_TRUE(row["kernel"] == "winner" && row["mode"] == "offline" && row["speedup"] == 1.25) << row;
  const Result other = run({"explain", "64x64x64", "--json", "--gpu", "h200"});
  EXPECT_EQ(other.rows().at(0)["kernel"], "first_choice");
  EXPECT_TRUE(ended(other, 0, "a winner only for NVIDIA H100"));

  store_winner("mixed", kSmallConfig, /*current=*/false);
  const Result stale = run({"explain", "64x64x64", "--json"});
  EXPECT_TRUE(ended(stale, 0, "tune it again"));
  row = stale.rows().at(0);
  EXPECT_TRUE(row["mode"] == "mixed" && row["tilehound_us"].is_null()) << row;
}

TEST_F(Explaining, CopesWithAWinnerThatHasARetiredKnobOrAnUnknownFamily) {
  store_text("mixed", formatted("{},retired=1", kSmallConfig), "older");
  const Result stale = run({"explain", "64x64x64", "--json"});
  ASSERT_TRUE(ended(stale, 0, "tune it again"));
  EXPECT_EQ(stale.rows().at(0)["config"], to_string(parse_config(kSmallConfig)));

  store_text("mixed", "stranger:side=8", "other");
  EXPECT_TRUE(ended(run({"explain", "64x64x64"}), 2, "with --family"));
}

TEST_F(Explaining, ShowsSourceThatCompilesAloneToTheSameCode) {
  const auto show = [](const char* form) {
    return run({"explain", "64x64x64", "--config", kSmallConfig, "--show", form}).out;
  };
  const std::string ptx = jit::compile_to_ptx({show("source"), nullptr, "sm_90a"});
  EXPECT_TRUE(contains(ptx, "mma.sync"));
  EXPECT_TRUE(contains(show("ptx"), ptx));

  if (!is_installed("nvdisasm") || !is_installed("cuobjdump")) GTEST_SKIP() << "needs a CUDA toolkit";
  EXPECT_TRUE(contains(show("sass"), "HMMA"));
  const auto cubin = folder.write("k.cubin", jit::compile({show("source"), nullptr, "sm_90a"})->image);
  const int registers =
      run({"explain", "64x64x64", "--config", kSmallConfig, "--json"}).rows().at(0)["registers"];
  EXPECT_TRUE(contains(output_of({"cuobjdump", "-res-usage", cubin}),
                       formatted("tilehound_kernel:\n  REG:{} ", registers)));
}

TEST_F(Explaining, ALadderWithoutAGpuIsPredictedAndEndsWithTheKernel) {
  const nlohmann::json rows =
      run({"explain", "2048x2048x2048", "--ladder", "--config", kSmallConfig, "--json"}).rows();
  EXPECT_EQ(rows.front()["step"], "naive");
  EXPECT_EQ(rows.back()["config"], to_string(parse_config(kSmallConfig)));
  for (const auto& row : rows)
    EXPECT_TRUE(row["status"] == "predicted" && row["tilehound_us"].is_null()) << row;
  EXPECT_GT(rows.front()["predicted_us"], 100 * rows.at(rows.size() - 2)["predicted_us"].get<double>());
  EXPECT_TRUE(contains(run({"explain", "2048x2048x2048", "--ladder", "--config", kSmallConfig}).out,
                       "nothing was run"));
}

TEST_F(Explaining, RefusesWhatMakesNoSense) {
  EXPECT_TRUE(ended(run({"explain", "64x64x63", "--config", "hopper"}), 2, "aligned"));
  EXPECT_TRUE(
      ended(run({"explain", "64x64x64", "--config", "hopper", "--config", "portable"}), 2, "--config"));
  EXPECT_TRUE(ended(run({"explain", "64x64x64", "--show", "c"}), 2, "sass"));
  EXPECT_TRUE(ended(run({"explain", "64x64x64", "--show", "ptx", "--ladder"}), 2, "excludes"));
  EXPECT_TRUE(ended(run({"emit", "64x64x64"}), 2, "--output"));
  EXPECT_TRUE(ended(run({"emit", "64x64x64", "-o", ""}), 2, "empty"));
  EXPECT_TRUE(
      ended(run({"emit", "64x64x64", "--config", kSmallConfig, "-o", folder.write("file", "")}), 1, "file"));
}

TEST_F(Explaining, EmitWritesTheWinnerAndKeepsEditedFilesUnlessForced) {
  store_winner("mixed", kSmallConfig);
  const Words command{"emit", "64x64x64", "-o", folder / "out"};
  ASSERT_TRUE(ended(run(command), 0));
  EXPECT_TRUE(contains(read_file(folder / "out/kernel.cu"), "static constexpr int tile_m = 32;"));
  EXPECT_TRUE(ended(run(command), 0));

  folder.write("out/kernel.cu", "mine");
  EXPECT_TRUE(ended(run(command), 2, "--force"));
  EXPECT_EQ(read_file(folder / "out/kernel.cu"), "mine");
  EXPECT_TRUE(ended(run({"emit", "64x64x64", "-o", folder / "out", "--force"}), 0));
  EXPECT_NE(read_file(folder / "out/kernel.cu"), "mine");
}

TEST_F(Explaining, EmitTakesAFamilyFromOutside) {
  folder.write("mine/family.json", R"({"format": 1, "name": "mine", "operation": "gemm", "source": "mine.cuh",
      "compute": [80, 999], "knobs": [{"name": "rows", "values": [7], "meaning": "Rows."}]})");
  const std::string source = R"(extern "C" __device__ const tilehound::GemmLaunch tilehound_launch{
    .threads = 32, .tile_m = tilehound::Config::rows, .tile_n = 1, .tile_k = 1};
extern "C" __global__ void tilehound_kernel(tilehound::GemmParams) {}
)";
  folder.write("mine/mine.cuh", "#include \"gemm/launch.h\"\n" + source);
  EXPECT_TRUE(
      contains(run({"explain", "64x64x64", "--family", folder / "mine"}).out, "10 x 64 tiles of 7x1"));
  ASSERT_TRUE(ended(run({"emit", "64x64x64", "--family", folder / "mine", "-o", folder / "out"}), 0));
  EXPECT_TRUE(read_file(folder / "out/mine.cuh").ends_with(source));
  EXPECT_FALSE(contains(read_file(folder / "out/kernel.cu"), "void*)tilehound_finish"));
}

// One program with kernels of two families, and another operation's launcher.
TEST_F(Explaining, EmittedKernelsBuildWithNvccAloneAndLinkTogether) {
  const nlohmann::json rows = run({"emit", "16x64x4096", "33x35x37", "attention:heads=2,q=64,d=64",
                                   "--epilogue", "bias+gelu", "-o", folder / "out", "--json"})
                                  .rows();
  ASSERT_EQ(rows.size(), 3);
  if (!is_installed("nvcc")) GTEST_SKIP() << "needs nvcc";
  const std::string first = rows[0]["folder"];
  const std::string second = rows[1]["folder"];
  const std::string third = rows[2]["folder"];
  const auto nvcc = [](const std::string& include, Words words) {
    words.insert(words.begin(), {"nvcc", "-std=c++20", "--expt-relaxed-constexpr", "-gencode",
                                 "arch=compute_90a,code=sm_90a", "-I" + include});
    EXPECT_NO_THROW(output_of(words));
  };
  nvcc(second, {"-c", second + "/kernel.cu", "-o", folder / "second.o"});
  ASSERT_TRUE(ended(run({"emit", "64x64x512", "--dtype=f32", "--family=simt", "-o", folder / "simt"}), 0));
  nvcc(folder / "simt", {"-c", folder / "simt/kernel.cu", "-o", folder / "simt.o"});
  nvcc(third, {"-c", third + "/launcher.cpp", "-o", folder / "third.o"});
  nvcc(first, {first + "/example.cu", first + "/kernel.cu", first + "/launcher.cpp", folder / "second.o",
               folder / "third.o", "-o", folder / "example"});
}

class GpuExplaining : public ::testing::Test {
 protected:
  void SetUp() override { TILEHOUND_REQUIRE_GPU(); }

  TempFolder folder;
  ScopedVariable database_variable{"TILEHOUND_DB", folder / "test.db"};
};

TEST_F(GpuExplaining, EveryStepOfALadderIsMeasured) {
  for (const char* dtype : {"f16", "f32"}) {
    const Result result = run({"explain", "520x520x520", "--dtype", dtype, "--ladder", "--json"});
    ASSERT_TRUE(ended(result, 0));
    for (const auto& row : result.rows())
      EXPECT_TRUE(row["status"] == "left_out" || row["tilehound_us"] > 0) << row;
  }
}

TEST_F(GpuExplaining, EmittedExamplesAreRightAndNoticeAWrongKernel) {
  if (!is_installed("nvcc")) GTEST_SKIP() << "needs nvcc";
  const std::vector<Words> problems = {
      {"200x1024x512"},
      {"128x128x16384", "--dtype", "f32", "--layout", "nn"},
      {"attention:heads=4,kv_heads=2,q=300,kv=500,d=64,causal"},
      {"attention:batch=3,heads=4,kv_heads=2,q=2,kv=900,d=64,causal,page=16,cache=e4m3,softcap,sinks"},
      {"300x256x128", "--groups", "5", "--epilogue", "bias+swiglu"},
      {"33x105x107", "--dtype", "bf16", "--epilogue", "silu(acc + bias) + residual"}};
  const auto build_and_run = [](const std::filesystem::path& place) {
    output_of({"make", "-C", place});
    return output_of({"env", place / "example"});
  };
  std::vector<std::future<std::string>> outputs;
  for (Words words : problems) {
    const std::filesystem::path place = folder / std::to_string(outputs.size());
    words.insert(words.begin(), {"emit", "-o", place});
    ASSERT_TRUE(ended(run(words), 0));
    outputs.push_back(std::async(std::launch::async, build_and_run, place));
  }

  ASSERT_TRUE(ended(run({"emit", "64x64x64", "--config", kSmallConfig, "-o", folder / "wrong"}), 0));
  std::string source = read_file(folder / "wrong/gemm/epilogue.cuh");
  source.insert(source.find("params.alpha"), "1.01F * ");
  folder.write("wrong/gemm/epilogue.cuh", source);
  try {
    ADD_FAILURE() << build_and_run(folder / "wrong");
  } catch (const Error& error) {
    EXPECT_TRUE(contains(error.what(), "WRONG")) << error.what();
  }
  for (auto& output : outputs) EXPECT_TRUE(output.get().starts_with("right"));
}

}  // namespace
}  // namespace tilehound::cli
