#include <set>

#include "reading.hpp"

namespace tilehound::sources {
namespace {

// Only attention, as "batch heads kv_heads q kv d dtype [mask] lengths *calls", and the errors.
Lines attention_in(Workload workload) {
  std::erase_if(workload.entries,
                [](const Entry& entry) { return entry.problem->text().starts_with("gemm"); });
  return lines_of(workload);
}

Lines typed_attention(const std::string& fields, const Options& options = {}) {
  return lines_of(read({"attention:" + fields}, options));
}

TEST(AttentionSource, IsTypedWithDefaultsAndAnySpellingOfItsType) {
  EXPECT_EQ(typed_attention("batch=2,heads=32,kv_heads=8,q=4096,kv=4096,d=128,causal"),
            Lines{"2 32 8 4096 4096 128 f16 causal equal *1"});
  EXPECT_EQ(typed_attention("heads=4,q=9,d=64", {.dtype = "bfloat16"}), Lines{"1 4 4 9 9 64 bf16 equal *1"});
  EXPECT_EQ(typed_attention(" Heads = 4, q=9, d=64, BFloat16, calls=3,"),
            Lines{"1 4 4 9 9 64 bf16 equal *3"});
  EXPECT_TRUE(mentions(read({"attention:heads=4,q=9,d=64,dtype=half"}, {.dtype = "bf16"}).warnings,
                       "--dtype bf16 is not applied"));
}

TEST(AttentionSource, TrainingAddsTheBackwardPassWhereThereIsOne) {
  const Workload workload =
      read({"attention:heads=4,q=9,d=64,calls=3", "attention:heads=4,q=9,d=64,page=16"}, {.training = true});
  ASSERT_EQ(workload.entries.size(), 3);
  EXPECT_EQ(workload.entries[1].problem->label(), "attention_backward b1 h4 q9 kv9 d64 f16");
  EXPECT_EQ(workload.entries[1].calls, 3);
  EXPECT_TRUE(mentions(workload.warnings, "adds no gradients of attention b1 h4 q9 kv9 d64 f16 page=16"));
}

TEST(AttentionSource, SharesATableWithAnOperationThatHasSomeOfItsFields) {
  const Workload workload = read_bytes("heads,q,d,hidden,intermediate\n4,9,64,,\n4,,64,256,512\n");
  EXPECT_EQ(
      lines_of(workload),
      lines_of(read({"attention:heads=4,q=9,d=64", "decode:heads=4,d=64,hidden=256,intermediate=512"}, {})));
  EXPECT_EQ(workload.warnings, Lines{});
}

TEST(AttentionSource, TakesTrueAndFalseAsATableDoes) {
  EXPECT_EQ(typed_attention("heads=4,q=9,d=64,causal=True,varlen=no"),
            typed_attention("heads=4,q=9,d=64,causal"));
  EXPECT_EQ(typed_attention("heads=4,q=9,d=64,causal=1.0,varlen=0.0"),
            typed_attention("heads=4,q=9,d=64,causal"));
}

TEST(AttentionSource, WarnsOfOptionsThatAreForProducts) {
  EXPECT_TRUE(mentions(read({"attention:heads=4,q=9,d=64"}, {.epilogue = "bias"}).warnings,
                       "--epilogue is not applied to attention"));
  EXPECT_TRUE(mentions(read({"suite:attention"}, {.layout = "nn"}).warnings, "--layout is not applied"));
}

TEST(AttentionSource, EachFaultIsNamed) {
  const std::pair<const char*, const char*> faults[] = {
      {"", "heads is missing"},
      {"heads=4,q=40 96,d=64", "q is \"40 96\""},
      {"heads=4,q=9,d=100", "head size is 100"},
      {"heads=4,kv_heads=3,q=9,d=64", "kv_heads"},
      {"heads=4,q=9,d=64,dtype=f32", "only f16 or bf16"},
      {"heads=4,q=9,d=64,f16,bf16", "given twice"},
      {"heads=4,q=9,d=64,casual", "attention has no \"casual\""}};
  for (const auto& [fields, message] : faults) EXPECT_TRUE(mentions(typed_attention(fields), message));
}

TEST(AttentionSource, IsReadFromListsTablesAndJsonBesideProducts) {
  const Lines expected = {"8 16 32 1 f16 f16 tn *1", "1 8 2 64 64 128 f16 causal window=9 equal *2"};
  for (const char* text :
       {"8x16x32\nattention:heads=8,kv_heads=2,q=64,d=128,causal,window=9,calls=2  # Two layers.\n",
        "op,m,n,k,heads,kv_heads,q,d,mask,calls\ngemm,8,16,32\nattention,,,,8,2,64,128,causal window=9,2\n",
        "m;n;k\n8;16;32\nHeads;KV_heads;Q;D;Causal;Window;Calls\n8;2;64;128;TRUE;9;2\n",
        R"([{"m": 8, "n": 16, "k": 32},
            {"heads": 8, "kv_heads": 2, "q": 64, "d": 128, "causal": true, "window": 9, "calls": 2}])"}) {
    const Workload workload = read_bytes(text);
    EXPECT_EQ(lines_of(workload), expected) << text;
    EXPECT_EQ(workload.warnings, Lines{}) << text;
  }
  EXPECT_EQ(lines_of(read_bytes("attention:heads=1,q=2,d=8\n")), Lines{"1 1 1 2 2 8 f16 equal *1"});
  EXPECT_TRUE(mentions(read_bytes("heads,q,d,causal\n1,2,8,maybe\n").errors, ":2: causal is \"maybe\""));
}

TEST(AttentionSource, ARowLosesNoCellWithoutAWord) {
  EXPECT_EQ(lines_of(read_bytes("heads,q,d,Precision,count\n8,128,64,bf16,100\n")),
            Lines{"1 8 8 128 128 64 bf16 equal *100"});
  EXPECT_EQ(lines_of(read_bytes(R"([{"heads": 8, "q": 9, "kv": 50, "d": 64, "before": 3, "after": 0,
                                     "bottom_right": true, "varlen": true}])")),
            Lines{"1 8 8 9 50 64 f16 causal window=4 bottom_right variable *1"});
  EXPECT_EQ(lines_of(read_bytes("Heads,KV Heads,Q (tokens),KV,D,Causal,Bottom-right\n8,2,9,50,64,yes,yes\n")),
            Lines{"1 8 2 9 50 64 f16 causal bottom_right equal *1"});
  EXPECT_TRUE(mentions(read_bytes("heads,q,d\n,128,64\n").errors, "heads is missing"));
  EXPECT_TRUE(mentions(read_bytes("heads,q,d,layout\n8,128,64,nn\n").warnings, "layout is not applied"));
  EXPECT_TRUE(mentions(read_bytes("heads,q,d,D\n8,128,64,32\n").errors, "two columns for \"d\""));
  EXPECT_TRUE(mentions(read_bytes(R"([{"m": 1, "n": 8, "k": 8, "activation": "gelu"}])").warnings,
                       "ignored keys: \"activation\""));
}

TEST(AttentionSource, TheSuitesHoldWhatIsPublished) {
  const Lines prefill = lines_of(read({"suite:attention"}, {}));
  EXPECT_EQ(std::set(prefill.begin(), prefill.end()).size(), 50);
  EXPECT_EQ(prefill.front(), "32 16 16 1024 1024 128 bf16 equal *1");
  EXPECT_EQ(prefill.back(), "1 8 8 32768 32768 256 bf16 causal equal *1");
  const Lines decode = lines_of(read({"suite:attention-decode"}, {}));
  EXPECT_EQ(decode.size(), 16);
  EXPECT_EQ(decode.back(), "64 32 8 1 32768 128 bf16 equal *1");
}

Workload model_attention(const std::string& members, Options options = {}) {
  options.attention = true;
  options.tokens = {16, 2048};
  return read_bytes("{" + members + R"(, "torch_dtype": "bfloat16", "hidden_size": 256, "head_dim": 64,
      "num_attention_heads": 8, "num_key_value_heads": 2, "intermediate_size": 704, "num_hidden_layers": 6,
      "vocab_size": 1000})",
                    options);
}

TEST(AttentionSource, AModelDecodesSmallTokenCountsAndPrefillsLargeOnes) {
  EXPECT_EQ(attention_in(model_attention(R"("model_type": "llama")")),
            (Lines{"16 8 2 1 4096 64 bf16 equal *6", "1 8 2 2048 2048 64 bf16 causal equal *6"}));
  EXPECT_EQ(
      attention_in(model_attention(R"("model_type": "llama")", {.tensor_parallel = 4, .contexts = {5, 7}})),
      (Lines{"16 2 1 1 5 64 bf16 equal *6", "16 2 1 1 7 64 bf16 equal *6",
             "1 2 1 2048 2048 64 bf16 causal equal *6"}));
  EXPECT_EQ(attention_in(model_attention(R"("model_type": "bert")")),
            (Lines{"1 8 2 16 16 64 bf16 equal *6", "1 8 2 2048 2048 64 bf16 equal *6"}));
}

TEST(AttentionSource, OnlyTheLayersThatHaveAModelsWindowGetIt) {
  const std::pair<const char*, int> models[] = {
      {R"("model_type": "mistral")", 6},
      {R"("model_type": "gemma2")", 3},
      {R"("model_type": "gemma3_text", "sliding_window_pattern": 3)", 4},
      {R"("model_type": "qwen2", "use_sliding_window": true, "max_window_layers": 4)", 2},
      {R"("model_type": "gpt_oss", "num_local_experts": 0, "layer_types": ["sliding_attention",
          "full_attention", "full_attention", "full_attention", "full_attention", "full_attention"])",
       1}};
  for (const auto& [members, layers] : models) {
    const Lines lines = attention_in(model_attention(formatted(R"({}, "sliding_window": 128)", members)));
    EXPECT_TRUE(mentions(lines, formatted("16 8 2 1 128 64 bf16 equal *{}", layers)));
    EXPECT_TRUE(mentions(lines, formatted("causal window=128 equal *{}", layers)));
  }
  EXPECT_EQ(attention_in(model_attention(R"("model_type": "qwen2", "sliding_window": 128)")).size(), 2);
}

TEST(AttentionSource, WhatAModelsAttentionHasBeyondTilehoundsIsNamed) {
  EXPECT_TRUE(mentions(model_attention(R"("model_type": "gpt_oss", "num_local_experts": 0)").warnings,
                       "without its sinks"));
  const Workload latent = model_attention(
      R"("model_type": "deepseek_v3", "kv_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8,
          "v_head_dim": 16, "n_routed_experts": null)");
  EXPECT_EQ(latent.unsupported.at(0).reason, "low-rank attention is not supported");
  EXPECT_TRUE(mentions(read({"8x8x8"}, {.attention = true}).warnings, "apply only to a model"));
}

}  // namespace
}  // namespace tilehound::sources
