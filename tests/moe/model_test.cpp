#include <gtest/gtest.h>

#include "sources/reading.hpp"

namespace tilehound::sources {
namespace {

constexpr const char* kMixtral = R"("num_hidden_layers": 3, "hidden_size": 256, "intermediate_size": 512,
    "num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 32, "vocab_size": 64, "torch_dtype": "bfloat16",
    "num_local_experts": 8, "num_experts_per_tok": 2)";

// The labels and calls of its problems that begin so, and then any errors.
Lines experts_of(std::string_view type, Options options = {}, std::string_view more = "",
                 std::string_view start = "moe") {
  options.tokens = {7};
  const Workload workload =
      read_bytes(formatted(R"({{"model_type": "{}", {}{}}})", type, kMixtral, more), options);
  Lines lines;
  for (const Entry& entry : workload.entries) {
    if (entry.problem->label().starts_with(start))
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

TEST(ModelExperts, AreRoutedAsOptimizeDoes) {
  const auto routing = [](std::string_view type, Options options, std::string_view more = "") {
    return experts_of(type, std::move(options), more, "route");
  };
  const Lines softmax{"route:tokens=7,experts=8,top=2,groups=1,top_groups=1,dtype=bf16,sigmoid=0 *3"};
  EXPECT_EQ(routing("mixtral", {.expert_parallel = 2, .caller = Caller::kOptimize}), softmax);
  EXPECT_EQ(routing("gpt_oss", {.decode_if_any = true}), softmax);
  EXPECT_EQ(routing("mixtral", {}), Lines{});
  const auto deepseek = [&](int groups) {
    return routing("deepseek_v3", {.caller = Caller::kOptimize},
                   formatted(R"(, "moe_intermediate_size": 64, "n_group": {}, "topk_group": 2)", groups));
  };
  EXPECT_EQ(deepseek(4),
            Lines{"route:tokens=7,experts=8,top=2,groups=4,top_groups=2,dtype=f32,sigmoid=1 *3"});
  EXPECT_EQ(deepseek(3), Lines{});
  EXPECT_EQ(deepseek(0), Lines{});
}

TEST(ModelExperts, AreGroupedProductsForOptimizeWhereNoKernelTakesTheLayer) {
  const Options options{.caller = Caller::kOptimize, .has_kernels = [](const Problem&) { return false; }};
  EXPECT_EQ(experts_of("mixtral", options, "", "14x"),
            (Lines{"14x1024x256 bf16 tn groups=8 *3", "14x256x512 bf16 tn groups=8 *3"}));
  EXPECT_EQ(experts_of("mixtral", options), Lines{});
}

TEST(ExpertsSource, ATableNeedsNoOpAndTokensFillInWhatIsOpen) {
  EXPECT_EQ(lines_of(read_bytes("tokens,experts,top,hidden,intermediate\n3,8,2,,\n,8,2,64,32\n",
                                {.tokens = {4, 5}})),
            (Lines{"3 8 2 1 1 f16 0 *1", "4 8 2 64 32 1 f16 plain dense swiglu 0 0 *1",
                   "5 8 2 64 32 1 f16 plain dense swiglu 0 0 *1"}));
  EXPECT_TRUE(mentions(read({"mixture:experts=8"}, {}).errors, "moe"));
  EXPECT_EQ(read({"m=16,n=64,k=64,weights=2:4"}, {}).entries.size(), 1);
}

}  // namespace
}  // namespace tilehound::sources
