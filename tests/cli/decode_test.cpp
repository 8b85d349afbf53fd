// The commands, on an operation that has no baseline.
#include "base/files.hpp"
#include "program.hpp"
#include "support/fake_gpu.hpp"

namespace tilehound::cli {
namespace {

class DecodingStep : public ::testing::Test {
 protected:
  const std::string step = "decode:tokens=16,hidden=256,intermediate=512,heads=4,d=64,layers=2";
  const TempFolder folder;
  const ScopedVariable database{"TILEHOUND_DB", folder / "results.db"};
};

TEST_F(DecodingStep, IsTunedWithoutAWordOfAnyLibrary) {
  const ScopedVariable driver = put_fake_gpu_on_path();
  const Result tune = run({"tune", step, "--candidates", "1"});
  EXPECT_TRUE(tune.status == 0 && contains(tune.out, "No library has a baseline")) << tune;
  EXPECT_TRUE(run({"db", "list", "--json"}).rows().at(0).at("vendor").is_null());
}

TEST_F(DecodingStep, IsFoundByTuningAModelForAGpuThatRunsIt) {
  const ScopedVariable no_gpu("CUDA_VISIBLE_DEVICES", "");
  write_file_atomically(
      folder / "config.json",
      R"({"model_type": "llama", "hidden_size": 256, "intermediate_size": 512, "vocab_size": 512,
      "num_attention_heads": 4, "num_hidden_layers": 2})");
  const auto last = [&](const char* gpu) {
    return run({"tune", folder / "config.json", "--tokens", "16", "--candidates", "1", "--gpu", gpu,
                "--json"})
        .rows()
        .back()
        .at("op");
  };
  EXPECT_EQ(last("h100"), "decode");
  EXPECT_EQ(last("a100"), "gemm");
}

TEST_F(DecodingStep, HoldsOutOnlyTokenCountsThatItTakes) {
  const ScopedVariable no_gpu("CUDA_VISIBLE_DEVICES", "");
  EXPECT_TRUE(ended(run({"evolve", "init", step, "suite:decode", "-w", folder / "workspace"}), 0));
  EXPECT_TRUE(ended(run({"evolve", "init", step + ",weights=int4", "-w", folder / "packed"}), 0));
}

}  // namespace
}  // namespace tilehound::cli
