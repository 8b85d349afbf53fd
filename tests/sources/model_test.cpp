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
  EXPECT_EQ(workload.entries.size(), 4 * kDenseLayers.size() - 1);  // The head has one row at 1 and at 2048.
  EXPECT_TRUE(mentions(workload.warnings, "M is 1, 16, 128 and 2048"));
}

TEST(Model, APipelineGivesEachOfItsModels) {
  const TempFolder folder;
  folder.write("model_index.json", R"({"_class_name": "NovelPipeline", "scheduler": ["diffusers", "A"],
      "text_encoder": ["transformers", "B"], "transformer": ["diffusers", "C"], "checker": ["other", "D"]})");
  for (const std::string part : {"text_encoder", "transformer", "checker"})
    folder.write(part + "/config.json", kDense);
  for (const std::filesystem::path& source : {folder.path(), folder / "model_index.json"})
    EXPECT_EQ(lines_of(read({source}, {.tokens = {7}})).front(), "7 576 256 1 bf16 bf16 tn *6");
}

TEST(Model, TheLanguageModelIsReadAndTheVisionTowerNamed) {
  const std::string config = R"({"vision_config": {"hidden_size": 64}, "text_config": )" +
                             replaced(kDense, "torch_dtype", "dtype") + "}";
  EXPECT_EQ(layers_of(config), kDenseLayers);
  EXPECT_TRUE(mentions(read_bytes(config).warnings, "only its language model is read"));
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
             "7 1000 256 1 bf16 bf16 tn *1", "7 16 4 256 80 1 bf16 plain dense swiglu 0 0 *3"}));
  for (const auto& [key, named] : {std::pair("num_experts_per_tok", "num_experts_per_tok"),
                                   {"n_routed_experts", "num_local_experts"},
                                   {"moe_intermediate_size", "moe_intermediate_size"}}) {
    EXPECT_TRUE(mentions(layers_of(replaced(fixture("config.json"), key, "x")),
                         formatted("the config has no {}", named)));
  }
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
           {R"("fp8", "weight_block_size": ["128", 128.0])", "block"},
           {R"("fp8", "weight_block_size": [64, 64])", ""},
           {R"("fbgemm_fp8")", "row"},
           {compressed("channel", fp8), "row"},
           {compressed("block", fp8), "block"}}) {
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
  EXPECT_EQ(layers_of(spared), (Lines{kDenseLayers[0], kDenseLayers[1], "7 1408 256 1 bf16 bf16 tn mxfp4 *3",
                                      "7 256 704 1 bf16 bf16 tn mxfp4 *3", kDenseLayers[4]}));
  EXPECT_EQ(layers_of(replaced(kDense, "bfloat16", "float32"))[0], "7 576 256 1 f32 f32 tn *3");
}

Lines layers_quantised_by(const std::string& settings) {
  return layers_of(dense_with(R"("quantization_config": {)" + settings + "}"));
}

std::string compressed_group(const char* weights, const char* target = "Linear") {
  return formatted(R"({{"targets": ["{}"], "input_activations": null, "weights": {{{}}}}})", target, weights);
}

TEST(Model, QuantisedWeightsArePackedProducts) {
  const auto compressed = [](const char* weights) {
    return R"("quant_method": "compressed-tensors", "config_groups": {"a": )" + compressed_group(weights) +
           "}";
  };
  for (const auto& [settings, weights] : std::vector<std::pair<std::string, std::string>>{
           {R"("quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": true)", "int4_zeros"},
           {R"("quant_method": "awq", "w_bit": 4.0, "q_group_size": 64.0)", "int4_g64_zeros"},
           {R"("quant_method": "gptq", "bits": 4, "group_size": -1, "desc_act": true)", "int4"},
           {R"("quant_method": "gptq", "bits": 4, "group_size": 96, "sym": false)", "int4_g32_zeros"},
           {R"("quant_method": "gptq", "bits": 8)", ""},
           {R"("quant_method": "gptq", "bits": 4, "group_size": 16)", ""},
           {compressed(R"("type": "int", "num_bits": 4, "group_size": 32, "symmetric": true)"), "int4_g32"},
           {compressed(R"("type": "int", "num_bits": 4, "group_size": null, "symmetric": false)"),
            "int4_zeros"},
           {compressed(R"("type": "int", "num_bits": 8)"), ""},
           {compressed(R"("type": "float", "num_bits": 4, "group_size": 16)"), "nvfp4"},
           {compressed(R"("type": "float", "num_bits": 4, "group_size": 32)"), "mxfp4"},
           {compressed(R"("type": "float", "num_bits": 8, "strategy": "channel")"), "fp8"},
           {compressed(R"("type": "float", "num_bits": 8, "strategy": "block")"), "fp8_block"},
           {compressed(R"("type": "float", "num_bits": 8, "strategy": "group", "group_size": 32)"), ""},
           {R"("quant_method": "compressed-tensors", "sparsity_config": {"sparsity_structure": "2:4"})",
            "2:4"},
           {R"("quant_method": "modelopt", "quant_algo": "NVFP4")", "nvfp4"},
           {R"("quant_method": "modelopt", "quant_algo": "W4A16_AWQ", "group_size": 64)", "int4_g64"},
           {R"("quant_method": "modelopt", "quant_algo": "W8A8_SQ_PER_CHANNEL")", ""}}) {
    const Lines layers = layers_quantised_by(settings);
    EXPECT_TRUE(
        mentions(layers, weights.empty() ? "!7 576 256" : "7 576 256 1 bf16 bf16 tn " + weights + " *3"))
        << settings;
    EXPECT_TRUE(mentions(layers, kDenseLayers[4])) << settings;
  }
  EXPECT_TRUE(mentions(layers_quantised_by(R"("quant_method": "gptq", "group_size": "many")"), "group_size"));
}

TEST(Model, EachLayerHasTheFormatThatItsConfigGivesIt) {
  const Lines expected = {kDenseLayers[0], kDenseLayers[1], "7 1408 256 1 bf16 bf16 tn int4 *3",
                          "7 256 704 1 bf16 bf16 tn int4_g32 *3", kDenseLayers[4]};
  EXPECT_EQ(layers_quantised_by(R"("quant_method": "gptq", "bits": 4, "group_size": 128,
      "dynamic": {"+:.*(down|o)_proj": {"group_size": 32}, "-:.*self_attn": {}})"),
            expected);
  EXPECT_EQ(layers_quantised_by(formatted(
                R"("ignore": ["re:.*self_attn", "lm_head"], "config_groups": {{"a": {}, "b": {}}})",
                compressed_group(R"("type": "int", "num_bits": 4, "group_size": 32)", "re:.*down_proj"),
                compressed_group(R"("type": "int", "num_bits": 4, "group_size": 128)"))),
            expected);
  const Lines mixed = layers_quantised_by(R"("quant_algo": "MIXED_PRECISION", "quantized_layers": {
      "model.layers.1.mlp.down_proj": {"quant_algo": "NVFP4"}, "model.layers.2.mlp.down_proj": {"quant_algo": "FP8"}})");
  for (const char* down : {"bf16 bf16 tn *1", "bf16 bf16 tn nvfp4 *1", "e4m3 bf16 tn tensor *1"})
    EXPECT_TRUE(mentions(mixed, formatted("7 256 704 1 {}", down)));
  EXPECT_EQ(layers_quantised_by(R"("quant_method": "awq", "zero_point": false, "group_size": 128,
      "dynamic": {"+:.*down_proj": {"group_size": 32}}, "modules_to_not_convert": ["self_attn"])"),
            expected);
  EXPECT_EQ(layers_quantised_by(R"("quant_method": "gptq", "dynamic": {".*down_proj": {"group_size": 32}},
      "modules_in_block_to_quantize": [["mlp.gate_proj", "mlp.up_proj"], ["mlp.down_proj"]])"),
            expected);
  for (
      const std::string& settings :
      {std::string(R"("quant_method": "gptq", "lm_head": true)"),
       std::string(
           R"("quant_algo": "MIXED_PRECISION", "quantized_layers": {"lm_head": {"quant_algo": "W4A16_AWQ"}})"),
       formatted(R"("ignore": ["re:.*self_attn"], "config_groups": {{"a": {}}})",
                 compressed_group(R"("type": "int", "num_bits": 4)"))})
    EXPECT_EQ(layers_quantised_by(settings).back(), "7 1000 256 1 bf16 bf16 tn int4 *1") << settings;
}

TEST(Model, TuningAddsWhatOptimizeCallsAsPassesOfItsOwn) {
  const std::string fp8 =
      dense_with(R"("quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]})");
  // The down projection's K is no multiple of 128.
  const Lines optimized = {"7 384 256 1 e4m3 bf16 tn dynamic *3", "7 96 256 1 e4m3 bf16 tn dynamic *6",
                           "7 256 384 1 e4m3 bf16 tn dynamic *3", "7 704 256 1 e4m3 bf16 tn dynamic *6"};
  Lines both = layers_of(fp8);
  EXPECT_EQ(layers_of(fp8, {.decode_if_any = true, .caller = Caller::kServer}), both);
  EXPECT_EQ(layers_of(fp8, {.layout = "tn", .decode_if_any = true}), both);
  both.insert(both.end(), optimized.begin(), optimized.end());
  const Workload workload = read_bytes(fp8, {.tokens = {7}, .decode_if_any = true});
  EXPECT_EQ(lines_of(workload), both);
  EXPECT_EQ(workload.entries.at(4).calls_by_pass,
            (std::map<Pass, int64_t>{{{7}, 1}, {{.tokens = 7, .optimized = true}, 1}}));

  const Workload left = read_bytes(replaced(fp8, "\"fp8\"", R"("fp8", "activation_scheme": "static")"),
                                   {.tokens = {7}, .caller = Caller::kOptimize});
  EXPECT_EQ(lines_of(left), Lines{kDenseLayers[4]});
  EXPECT_TRUE(mentions(left.warnings, "optimize leaves layers such as model.layers.*.self_attn.q_proj"));
}

TEST(Model, ModulesThatAreNotQuantisedKeepTheModelsType) {
  const auto sparing = [](const std::string& modules) {
    return dense_with(R"("quantization_config": {"quant_method": "fbgemm_fp8", "ignore": [)" + modules +
                      "]}");
  };
  const std::string listed = sparing(R"("lm_head", "model.layers.0.input_layernorm", "model.layers.0",
      "model.layers.2.self_attn.q_proj", "layers.2.self_attn.k_proj", "*.2.self_attn.v*", "re:.*down_proj$")");
  EXPECT_EQ(layers_of(listed),
            (Lines{"7 576 256 1 bf16 bf16 tn *2", "7 256 384 1 bf16 bf16 tn *1",
                   "7 1408 256 1 bf16 bf16 tn *1", kDenseLayers[3], "7 576 256 1 e4m3 bf16 tn row *1",
                   "7 256 384 1 e4m3 bf16 tn row *2", "7 1408 256 1 e4m3 bf16 tn row *2", kDenseLayers[4]}));
  for (const char* two_blocks : {R"("re:.*layers.[0-1].mlp")", R"x("re:.*layers\\.(?!1)\\d+.mlp")x"})
    EXPECT_TRUE(mentions(layers_of(sparing(two_blocks)), "7 1408 256 1 bf16 bf16 tn *2")) << two_blocks;
  EXPECT_TRUE(mentions(layers_of(sparing(R"x("re:(")x")), "no regular expression"));
}

TEST(Model, ExpertsAreExemptUnderTheNamesThatACheckpointGivesThem) {
  for (const char* name :
       {"model.layers.4.mlp.experts", "model.layers.4.mlp.experts.0.down_proj",
        R"(re:.*4.mlp.experts.\\d+.down_proj)", "layers.4.block_sparse_moe.experts.*.w2"}) {
    const Lines layers = layers_of(replaced(
        fixture("config.json"), "{",
        formatted(R"({{"quantization_config": {{"quant_method": "fp8", "ignored_layers": ["{}"]}},)", name)));
    EXPECT_TRUE(mentions(layers, "28 256 80 1 bf16 bf16 tn 16 *1")) << name;
    EXPECT_TRUE(mentions(layers, "7 16 256 1 bf16 bf16 tn *3")) << "The router.";
  }
}

TEST(Model, ModelOptsOwnFileGivesTheQuantisation) {
  const TempFolder folder;
  folder.write("config.json", kDense);
  folder.write("hf_quant_config.json",
               R"({"quantization": {"quant_algo": "FP8", "exclude_modules": ["*.1.mlp*"]}})");
  for (const std::filesystem::path& source : {folder.path(), folder / "config.json"}) {
    const Lines layers = lines_of(read({source}, {.tokens = {7}}));
    EXPECT_EQ(layers[0], "7 576 256 1 e4m3 bf16 tn tensor *3");
    EXPECT_TRUE(mentions(layers, "7 1408 256 1 bf16 bf16 tn *1"));
    EXPECT_EQ(layers.back(), kDenseLayers[4]);
  }
  folder.write("hf_quant_config.json",
               R"({"quantization": {"quant_algo": null, "kv_cache_quant_algo": "FP8"}})");
  EXPECT_EQ(lines_of(read({folder.path()}, {.tokens = {7}})), kDenseLayers);
}

TEST(Model, NemotronHHasMambaProjectionsAndLatentExperts) {
  const std::string hybrid =
      replaced(dense_with(R"("hybrid_override_pattern": "ME*-M", "limit": [-Infinity, NaN],
      "mamba_num_heads": 8, "mamba_head_dim": 64, "n_groups": 2, "ssm_state_size": 16, "n_routed_experts": 4,
      "num_experts_per_tok": 2, "moe_intermediate_size": 80, "moe_latent_size": 32,
      "moe_shared_expert_intermediate_size": 160)"),
               "llama", "nemotron_h");
  // Mamba's first projection gives z and x (512 each), B and C (2 * 16 each), and a step for each head.
  EXPECT_EQ(
      layers_of(hybrid),
      (Lines{"7 1096 256 1 bf16 bf16 tn *2", "7 256 512 1 bf16 bf16 tn *2", "7 4 256 1 bf16 bf16 tn *1",
             "7 32 256 1 bf16 bf16 tn *1", "14 80 32 1 bf16 bf16 tn 4 *1", "14 32 80 1 bf16 bf16 tn 4 *1",
             "7 256 32 1 bf16 bf16 tn *1", "7 160 256 1 bf16 bf16 tn *1", "7 256 160 1 bf16 bf16 tn *1",
             "7 576 256 1 bf16 bf16 tn *1", "7 256 384 1 bf16 bf16 tn *1", "7 704 256 1 bf16 bf16 tn *1",
             "7 256 704 1 bf16 bf16 tn *1", kDenseLayers[4]}));
}

TEST(Model, LayersThatAModelHasAsOneMatrixAreNeverSeparate) {
  for (const char* type : {"phi3", "gpt_neox", "falcon", "bloom", "gpt_bigcode"}) {
    const std::string config = replaced(kDense, "llama", type);
    EXPECT_EQ(layers_of(config, {.separate_layers = true}), layers_of(config)) << type;
  }
  EXPECT_EQ(layers_of(replaced(kDense, "llama", "phi3"), {.separate_layers = true}), kDenseLayers);
}

TEST(Model, OnlyALanguageModelHasAVocabularyHead) {
  EXPECT_EQ(layers_of(dense_with(R"("architectures": ["LlamaForCausalLM"])")), kDenseLayers);
  EXPECT_EQ(layers_of(dense_with(R"("architectures": ["LlamaForSequenceClassification"])")),
            Lines(kDenseLayers.begin(), kDenseLayers.end() - 1));
}

TEST(Model, AProblemNamesItsLayers) {
  const Workload workload = read_bytes(kDense, {.tokens = {7}, .attention = true});
  EXPECT_EQ(workload.entries.front().layers, Lines{"model.layers.*.self_attn.q_proj+k_proj+v_proj"});
  EXPECT_EQ(workload.entries.back().layers, Lines{"model.layers.*.self_attn"});
}

TEST(Model, TheHeadTakesOnlyTheLastTokenOfAPrompt) {
  const auto head_rows = [](const std::string& config, bool training = false) {
    std::vector<int64_t> rows;
    for (const Entry& entry : read_bytes(config, {.tokens = {512, 513, 600}, .training = training}).entries) {
      if (entry.problem->label().find("x1000x256") != std::string::npos)
        rows.push_back(entry.problem->tokens());
    }
    return rows;
  };
  EXPECT_EQ(head_rows(kDense), (std::vector<int64_t>{512, 1}));
  EXPECT_EQ(head_rows(kDense, true), (std::vector<int64_t>{512, 513, 600}));
  EXPECT_EQ(head_rows(replaced(kDense, "llama", "bert")), (std::vector<int64_t>{512, 513, 600}));
}

TEST(Model, AProblemOfSeveralPassesIsInEachAndCountsOnce) {
  const Workload workload = read_bytes(dense_with(R"("sliding_window": 64)"),
                                       {.tokens = {1, 600}, .attention = true, .contexts = {100, 200}});
  const Entry& head = workload.entries.at(8);
  EXPECT_EQ(head.calls, 1);
  EXPECT_EQ(head.calls_by_pass, (std::map<Pass, int64_t>{{{1}, 1}, {{600}, 1}}));
  const Entry& attention = workload.entries.at(9);
  EXPECT_EQ(attention.calls, 3);
  EXPECT_EQ(attention.calls_by_pass, (std::map<Pass, int64_t>{{{1, false, 100}, 3}, {{1, false, 200}, 3}}));
}

TEST(Model, GivesADecodingStepForEachFewTokensAndEachContext) {
  const auto steps = [](const std::string& config, Options options) {
    options.decode = true;
    Workload workload = read_bytes(replaced(config, "48", "64"), options);
    std::erase_if(workload.entries,
                  [](const Entry& entry) { return entry.problem->text().starts_with("gemm"); });
    return workload;
  };
  EXPECT_EQ(lines_of(steps(dense_with(R"("sliding_window": 150)"),
                           {.tokens = {16, 65}, .contexts = {100, 200, 300}})),
            (Lines{"16 256 704 8 2 64 100 3 bf16 silu 0 0 dense 0 *1",
                   "16 256 704 8 2 64 150 3 bf16 silu 0 0 dense 0 *1"}));
  EXPECT_TRUE(mentions(steps(kDense, {.tokens = {65}}).warnings, "at most 64 tokens"));
  const Workload unasked =
      read_bytes(replaced(kDense, "llama", "olmo2"), {.tokens = {1}, .decode_if_any = true});
  EXPECT_TRUE(unasked.unsupported.empty() && !unasked.entries.empty());
  for (const auto& [config, options, reason] : std::vector<std::tuple<std::string, Options, const char*>>{
           {kDense, {.tensor_parallel = 2}, "--tp"},
           {kDense, {.dtype = "f32"}, "f16 or bf16"},
           {replaced(kDense, "704", "700"), {}, "the intermediate size is 700"},
           {dense_with(R"("attention_bias": true)"), {}, "o_proj has a bias"},
           {dense_with(R"("mlp_bias": true)"), {}, "gate_proj has a bias"},
           {replaced(kDense, "llama", "olmo2"), {}, "olmo2"},
           {dense_with(R"("architectures": ["LlamaModel"])"), {}, "causal language model"},
           {dense_with(R"("quantization_config": {"quant_method": "fp8"})"), {}, "quantised"}}) {
    const Workload workload = steps(config, options);
    EXPECT_TRUE(workload.entries.empty()) << reason;
    EXPECT_TRUE(mentions(mapped(workload.unsupported, &Unsupported::reason), reason));
  }
}

TEST(Model, WhatIsNotKnownIsRefusedByNameWithTheWayOut) {
  const Lines novel = layers_of(replaced(kDense, "llama", "novel"));
  ASSERT_EQ(novel.size(), 1);
  EXPECT_TRUE(mentions(novel, "\"novel\" is not read"));
  EXPECT_TRUE(mentions(novel, "Python package"));
  EXPECT_TRUE(mentions(layers_of(dense_with(R"("layer_types": ["conv"])")), "layer_types has \"conv\""));
  EXPECT_TRUE(mentions(layers_of(R"({"hidden_size": 64})"), "no model_type"));
  EXPECT_TRUE(mentions(read({"some-owner/Some-Model-3.1"}, {}).errors, "Hugging Face Hub"));
}

// Of tensors given as "name dtype shape", without their data.
std::string safetensors(const Lines& tensors) {
  Lines members = {R"("__metadata__": {"format": "pt"})"};
  for (const std::string& tensor : tensors) {
    const std::vector<std::string_view> parts = split(tensor, ' ');
    members.push_back(formatted(R"("{}": {{"dtype": "{}", "shape": [{}]}})", parts[0], parts[1], parts[2]));
  }
  const std::string header = "{" + join(members, ",") + "}";
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + header;
}

TEST(Checkpoint, GivesTheLayersOfATypeThatIsNotKnown) {
  const TempFolder folder;
  folder.write("config.json",
               R"({"model_type": "novel", "architectures": ["NovelForCausalLM"], "vocab_size": 99,
                                  "hidden_size": 64, "num_experts_per_tok": 2})");
  folder.write(
      "a.safetensors",
      safetensors({"embed_tokens.weight BF16 99,64", "h.0.norm.weight BF16 64", "h.0.conv.weight BF16 64,1,4",
                   "h.0.attn.q_proj.weight BF16 96,64", "h.0.attn.q_proj.bias BF16 96",
                   "h.0.attn.v_proj.weight BF16 32,64", "h.0.experts.0.w2.weight F8_E4M3 64,48"}));
  folder.write("b.safetensors", safetensors({"h.0.experts.1.w2.weight F8_E4M3 64,48",
                                             "h.1.experts.gate_up_proj BF16 5,64,80"}));
  EXPECT_EQ(lines_of(read({folder.path()}, {.tokens = {7}})),
            (Lines{"7 128 64 1 bf16 bf16 tn bias *1", "14 64 48 1 e4m3 bf16 tn tensor 2 *1",
                   "14 80 64 1 bf16 bf16 nn 5 *1", "7 99 64 1 bf16 bf16 tn *1"}));
  EXPECT_TRUE(mentions(read({folder.path()}, {.tensor_parallel = 2}).errors, "nothing says how --tp"));
}

TEST(Checkpoint, NeedsNoConfig) {
  const TempFolder folder;
  folder.write("model.safetensors", safetensors({"fc.weight F16 96,64"}));
  for (const std::filesystem::path& source : {folder.path(), folder / "model.safetensors"})
    EXPECT_EQ(lines_of(read({source}, {.tokens = {7}})), Lines{"7 96 64 1 f16 f16 tn *1"});
}

TEST(Checkpoint, OneThatIsCutPackedOrLacksAShardIsRefused) {
  const TempFolder folder;
  const std::string whole = safetensors({"fc.weight F16 96,64"});
  for (size_t size = 0; size < whole.size(); size += 5) {
    folder.write("a.safetensors", whole.substr(0, size));
    ASSERT_TRUE(mentions(read({folder.path()}, {}).errors, "no whole header")) << size;
  }
  folder.write("a.safetensors", safetensors({"fc.qweight I32 8,96"}));
  EXPECT_TRUE(mentions(read({folder.path()}, {}).errors, "packed"));
  folder.write("model.safetensors.index.json",
               R"({"weight_map": {"x": "a.safetensors", "y": "b.safetensors"}})");
  EXPECT_TRUE(mentions(read({folder.path()}, {}).errors, "b.safetensors is missing"));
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
