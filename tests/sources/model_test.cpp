// Models, from configs with sizes small enough to work out by hand.
#include "reading.hpp"

namespace tilehound::sources {
namespace {

// Queries are 8 * 48 = 384 wide, keys and values 2 * 48 = 96 each.
const std::string kDense =
    R"({"model_type": "llama", "torch_dtype": "bfloat16", "hidden_size": 256, "head_dim": 48,
    "num_attention_heads": 8, "num_key_value_heads": 2, "intermediate_size": 704, "num_hidden_layers": 3,
    "vocab_size": 1000})";

const Lines kDenseLayers = {"7 576 256 1 bf16 bf16 tn *3", "7 256 384 1 bf16 bf16 tn *3",
                            "7 1408 256 1 bf16 bf16 tn *3", "7 256 704 1 bf16 bf16 tn *3",
                            "7 1000 256 1 bf16 bf16 tn *1"};

std::string dense_with(const std::string& members) { return replaced(kDense, "{", "{" + members + ", "); }

Lines layers_of(const std::string& config, Options options = {}) {
  options.tokens = {7};
  return lines_of(read_bytes(config, options));
}

TEST(Model, GivesFusedLayersWithACallForEachBlock) { EXPECT_EQ(layers_of(kDense), kDenseLayers); }

TEST(Model, GivesSeparateLayersOnRequest) {
  EXPECT_EQ(
      layers_of(kDense, {.separate_layers = true}),
      (Lines{"7 384 256 1 bf16 bf16 tn *3", "7 96 256 1 bf16 bf16 tn *6", "7 256 384 1 bf16 bf16 tn *3",
             "7 704 256 1 bf16 bf16 tn *6", "7 256 704 1 bf16 bf16 tn *3", "7 1000 256 1 bf16 bf16 tn *1"}));
}

TEST(Model, TensorParallelismSplitsLayersAndCopiesKeyHeads) {
  EXPECT_EQ(layers_of(kDense, {.tensor_parallel = 4}),
            (Lines{"7 192 256 1 bf16 bf16 tn *3", "7 256 96 1 bf16 bf16 tn *3", "7 352 256 1 bf16 bf16 tn *3",
                   "7 256 176 1 bf16 bf16 tn *3", "7 250 256 1 bf16 bf16 tn *1"}));
  EXPECT_TRUE(
      mentions(layers_of(kDense, {.tensor_parallel = 3}), "--tp 3 does not divide the attention heads (8)"));
}

TEST(Model, AFolderStandsForItsConfigAndTokensHaveADefault) {
  const TempFolder folder;
  EXPECT_TRUE(mentions(read({folder.path().string()}, {}).errors, "no config.json"));
  folder.write("config.json", kDense);
  const Workload workload = read({folder.path().string()}, {});
  EXPECT_EQ(workload.entries.size(), 4 * kDenseLayers.size());
  EXPECT_TRUE(mentions(workload.warnings, "M is 1, 16, 128 and 2048"));
}

TEST(Model, TheLanguageModelIsReadAndTheVisionTowerNamed) {
  const std::string config = R"({"vision_config": {"hidden_size": 64}, "text_config": )" +
                             replaced(kDense, "torch_dtype", "dtype") + "}";
  EXPECT_EQ(layers_of(config), kDenseLayers);
  EXPECT_TRUE(mentions(read_bytes(config).warnings, "vision_config are not understood"));
}

TEST(Model, Gpt2HasBiasesNoGateAndTransposedWeights) {
  EXPECT_EQ(
      layers_of(
          R"({"model_type": "gpt2", "n_embd": 64, "n_head": 4, "n_layer": 2, "n_inner": null, "vocab_size": 99})"),
      (Lines{"7 192 64 1 f16 f16 nn bias *2", "7 64 64 1 f16 f16 nn bias *2", "7 256 64 1 f16 f16 nn bias *2",
             "7 64 256 1 f16 f16 nn bias *2", "7 99 64 1 f16 f16 tn *1"}));
}

TEST(Model, RoutedExpertsAreGroupsWithARowForEachTokenThatTheyGet) {
  EXPECT_EQ(
      layers_of(fixture("config.json")),
      (Lines{"7 176 256 1 bf16 bf16 tn *5", "7 192 96 1 bf16 bf16 tn *5", "7 224 64 1 bf16 bf16 tn *5",
             "7 256 96 1 bf16 bf16 tn *5", "7 1408 256 1 bf16 bf16 tn *2", "7 256 704 1 bf16 bf16 tn *2",
             "7 16 256 1 bf16 bf16 tn *3", "28 160 256 1 bf16 bf16 tn 16 *3",
             "28 256 80 1 bf16 bf16 tn 16 *3", "7 320 256 1 bf16 bf16 tn *3", "7 256 160 1 bf16 bf16 tn *3",
             "7 1000 256 1 bf16 bf16 tn *1"}));
  EXPECT_TRUE(
      mentions(layers_of(replaced(fixture("config.json"), "num_experts_per_tok", "x")), "!7 160 256"));
  EXPECT_TRUE(
      mentions(layers_of(replaced(fixture("config.json"), ": 16,\n  \"n_shared", ": 513, \"n_shared")),
               "!28 160 256 1 bf16 bf16 tn 513"));
}

TEST(Model, AGatedEpilogueGoesToTheGateAndUpLayerAlone) {
  Lines expected = kDenseLayers;
  expected[2] = "7 1408 256 1 bf16 bf16 tn swiglu *3";
  EXPECT_EQ(layers_of(kDense, {.epilogue = "swiglu"}), expected);
  EXPECT_TRUE(
      mentions(layers_of(dense_with(R"("mlp_bias": true)"), {.epilogue = "swiglu", .separate_layers = true}),
               "7 1408 256 1 bf16 bf16 tn bias+swiglu *3"));
}

TEST(Model, WarnsOfAnEpilogueOnlyIfNoLayerTakesIt) {
  EXPECT_FALSE(mentions(read_bytes(kDense, {.epilogue = "swiglu"}).warnings, "is not applied"));
  EXPECT_TRUE(mentions(read_bytes(kDense, {.epilogue = "relu"}).warnings, "is not applied"));
}

TEST(Model, Fp8WeightsGetTheScalesOfTheirScheme) {
  const auto compressed = [](const char* strategy, const char* inputs) {
    return formatted(R"("compressed-tensors", "config_groups": {{"group_0": {{"input_activations": {},
        "weights": {{"type": "float", "num_bits": 8, "strategy": "{}", "block_structure": [128, 128]}}}}}})",
                     inputs, strategy);
  };
  const char* fp8 = R"({"type": "float", "num_bits": 8})";
  for (const auto& [scheme, scales] : std::vector<std::pair<std::string, std::string>>{
           {R"("fp8")", "tensor"},
           {R"("fp8", "fmt": "e4m3", "weight_block_size": [128, 128])", "block"},
           {R"("fp8", "weight_block_size": [64, 64])", ""},
           {R"("fbgemm_fp8")", "row"},
           {compressed("channel", fp8), "row"},
           {compressed("block", fp8), "block"},
           {compressed("channel", "null"), ""}}) {
    const Lines layers =
        layers_of(dense_with(formatted(R"("quantization_config": {{"quant_method": {}}})", scheme).c_str()));
    EXPECT_TRUE(
        mentions(layers, scales.empty() ? "!7 576 256" : "7 576 256 1 e4m3 bf16 tn " + scales + " *3"))
        << scheme;
    EXPECT_TRUE(mentions(layers, kDenseLayers[4])) << scheme;
  }
}

TEST(Model, OtherQuantisedLayersAreUnsupportedUnlessADtypeIsGiven) {
  const std::string int8 = dense_with(R"("quantization_config": {"quant_method": "int8"})");
  EXPECT_EQ(layers_of(int8),
            (Lines{kDenseLayers[4], "!7 576 256 1 i8 bf16 tn *3", "!7 256 384 1 i8 bf16 tn *3",
                   "!7 1408 256 1 i8 bf16 tn *3", "!7 256 704 1 i8 bf16 tn *3"}));
  EXPECT_EQ(layers_of(int8, {.dtype = "bf16"}), kDenseLayers);
  const std::string spared =
      replaced(int8, "\"int8\"", R"("mxfp4", "modules_to_not_convert": ["layers.*.self_attn"])");
  EXPECT_EQ(read_bytes(spared, {.tokens = {7}}).entries.size(), 3);
  EXPECT_EQ(layers_of(replaced(kDense, "bfloat16", "float32"))[0], "7 576 256 1 f32 f32 tn *3");
}

TEST(Model, ModulesThatAreNotQuantisedKeepTheModelsType) {
  const auto sparing = [](const std::string& modules) {
    return dense_with(R"("quantization_config": {"quant_method": "fbgemm_fp8", "ignore": [)" + modules +
                      "]}");
  };
  const std::string listed = sparing(R"("lm_head", "model.layers.0.input_layernorm", "model.layers.0",
      "model.layers.2.self_attn.q_proj", "model.layers.2.self_attn.k_proj", "re:.*down_proj$")");
  EXPECT_EQ(layers_of(listed), (Lines{"7 576 256 1 bf16 bf16 tn *2", "7 576 256 1 e4m3 bf16 tn row *1",
                                      "7 256 384 1 bf16 bf16 tn *1", "7 256 384 1 e4m3 bf16 tn row *2",
                                      "7 1408 256 1 bf16 bf16 tn *1", "7 1408 256 1 e4m3 bf16 tn row *2",
                                      kDenseLayers[3], kDenseLayers[4]}));
  EXPECT_EQ(read_bytes(listed, {.tokens = {7}}).warnings, Lines{});
  for (const char* unclear : {R"("re:.*layers.[0-1].mlp")", R"x("re:.*layers.(0|2).mlp")x", R"("c_fc")"})
    EXPECT_TRUE(mentions(read_bytes(sparing(unclear)).warnings, "are read as if they were")) << unclear;
}

TEST(Model, LayersThatAreNotUnderstoodAreNamed) {
  const std::string hybrid = replaced(
      dense_with(R"("hybrid_override_pattern": "M-M*-", "limit": [-Infinity, NaN])"), "llama", "nemotron_h");
  EXPECT_EQ(layers_of(hybrid),
            (Lines{"7 576 256 1 bf16 bf16 tn *1", "7 256 384 1 bf16 bf16 tn *1",
                   "7 704 256 1 bf16 bf16 tn *2", "7 256 704 1 bf16 bf16 tn *2", kDenseLayers[4]}));
  EXPECT_TRUE(mentions(read_bytes(hybrid).warnings, "2 layers of kind \"Mamba\""));
  EXPECT_TRUE(
      mentions(read_bytes(dense_with(R"("layer_types": ["conv", "full_attention", "conv"])")).warnings,
               "2 layers of kind \"conv\""));
  EXPECT_TRUE(mentions(read_bytes(replaced(kDense, "llama", "novel")).warnings, "\"novel\" is not known"));
}

TEST(Model, ABadConfigGivesTheKeyAtFaultAndNoLayers) {
  for (const char* size : {"null", "-256", "256.5", "[256]", "1e18"}) {
    const Workload workload = read_bytes(replaced(kDense, "256", size));
    EXPECT_TRUE(mentions(workload.errors, "hidden_size"));
    EXPECT_TRUE(workload.entries.empty());
  }
  EXPECT_TRUE(mentions(read_bytes(kDense.substr(0, 60)).errors, "ends early"));
}

}  // namespace
}  // namespace tilehound::sources
