#include <gtest/gtest.h>

#include "sources/reading.hpp"

namespace tilehound::sources {
namespace {

constexpr const char* kMixtral = R"("num_hidden_layers": 3, "hidden_size": 256, "intermediate_size": 512,
    "num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 32, "vocab_size": 64, "torch_dtype": "bfloat16",
    "num_local_experts": 8, "num_experts_per_tok": 2)";

// The labels and calls of its layers of experts, and then any errors.
Lines experts_of(std::string_view type, Options options = {}, std::string_view more = "") {
  options.tokens = {7};
  const Workload workload =
      read_bytes(formatted(R"({{"model_type": "{}", {}{}}})", type, kMixtral, more), options);
  Lines lines;
  for (const Entry& entry : workload.entries) {
    if (entry.problem->text().starts_with("moe:"))
      lines.push_back(formatted("{} *{}", entry.problem->label(), entry.calls));
  }
  lines.insert(lines.end(), workload.errors.begin(), workload.errors.end());
  return lines;
}

TEST(ModelExperts, AreOneLayerInTheirCheckpointsForm) {
  EXPECT_EQ(experts_of("mixtral"), Lines{"moe t7 e2/8 256x512 bf16 *3"});
  EXPECT_EQ(experts_of("gpt_oss"), Lines{"moe t7 e2/8 256x512 bf16 interleaved transposed *3"});
  EXPECT_EQ(
      experts_of("mixtral", {},
                 R"(, "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]})"),
      Lines{"moe t7 e2/8 256x512 bf16 fp8 *3"});
  EXPECT_EQ(experts_of("gpt_oss", {}, R"(, "quantization_config": {"quant_method": "mxfp4"})"),
            Lines{"moe t7 e2/8 256x512 bf16 mxfp4 interleaved *3"});
  EXPECT_EQ(experts_of("mixtral", {}, R"(, "hidden_act": "mish")"), Lines{});
}

TEST(ModelExperts, GpusThatDivideThemDoNotAlsoDivideTheirWidths) {
  EXPECT_EQ(experts_of("mixtral", {.tensor_parallel = 4}), Lines{"moe t7 e2/8 256x128 bf16 *3"});
  EXPECT_EQ(experts_of("mixtral", {.expert_parallel = 4}), Lines{"moe t7 e2/2 256x512 bf16 r4 *3"});
  EXPECT_EQ(experts_of("mixtral", {.tensor_parallel = 4, .expert_parallel = 2}),
            Lines{"moe t7 e2/4 256x256 bf16 r2 *3"});
  EXPECT_TRUE(
      mentions(experts_of("mixtral", {.expert_parallel = 3}), "--ep 3 does not divide the experts (8)"));
}

}  // namespace
}  // namespace tilehound::sources
