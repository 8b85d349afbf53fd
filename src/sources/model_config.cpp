// The layers of the common language models, from their config.json alone. scripts/check_models.py holds each
// type to a forward pass of transformers' own code.
#include <algorithm>
#include <nlohmann/json.hpp>
#include <span>
#include <utility>

#include "sources/model.hpp"
#include "sources/text.hpp"

namespace tilehound::sources {
namespace {

// Products of two sizes stay far inside 64 bits.
constexpr int64_t kMaxConfigSize = 100'000'000;
constexpr int64_t kMaxBlocks = 1000;

using Keys = std::initializer_list<std::string_view>;

// The first of `keys` that is set; 0 if none is.
int64_t optional_size(const Json& config, Keys keys, int64_t largest = kMaxConfigSize) {
  for (const std::string_view key : keys) {
    const std::string text = scalar_text(member(config, key));
    if (!is_one_of(text, {"", "0", "0.0"})) return parse_count(key, text, largest);
  }
  return 0;
}

int64_t required_size(const Json& config, Keys keys, int64_t largest = kMaxConfigSize) {
  const int64_t size = optional_size(config, keys, largest);
  if (size == 0) fail(Cause::kBadInput, "the config has no {}; add it", *keys.begin());
  return size;
}

enum Bias { kQkvBias = 1, kOutputBias = 2, kMlpBias = 4, kAllBiases = 7 };

// What a model's code fixes, and its config does not say. Layers that share a name are one matrix.
struct Architecture {
  std::string_view types;
  int biases = 0;
  std::string_view up = "mlp.gate_proj mlp.up_proj";
  std::string_view down = "mlp.down_proj";
  std::string_view attention = "self_attn";
  std::string_view qkv = "q_proj k_proj v_proj";
  std::string_view output = "self_attn.o_proj";
  std::string_view blocks = "model.layers";
};

constexpr Architecture kArchitectures[] = {
    {"llama mistral mixtral qwen3 qwen3_moe qwen3_vl qwen3_vl_moe gemma gemma2 gemma3 granite olmo2 olmoe "
     "cohere "
     "deepseek_v2 deepseek_v3 kimi_k2"},
    {"qwen2 qwen2_moe qwen2_vl qwen2_5_vl", kQkvBias},
    {"gpt_oss", kAllBiases},
    {"phi3", 0, "mlp.gate_up_proj mlp.gate_up_proj", "mlp.down_proj", "self_attn", "qkv_proj"},
    {"nemotron", 0, "mlp.up_proj"},
    {"nemotron_h", 0, "mixer.up_proj", "mixer.down_proj", "mixer", "q_proj k_proj v_proj", "mixer.o_proj"},
    {"starcoder2", kAllBiases, "mlp.c_fc", "mlp.c_proj"},
    {"phi", kAllBiases, "mlp.fc1", "mlp.fc2", "self_attn", "q_proj k_proj v_proj", "self_attn.dense"},
    {"opt", kAllBiases, "fc1", "fc2", "self_attn", "q_proj k_proj v_proj", "self_attn.out_proj",
     "model.decoder.layers"},
    {"gpt2 gpt_bigcode", kAllBiases, "mlp.c_fc", "mlp.c_proj", "attn", "c_attn", "attn.c_proj",
     "transformer.h"},
    {"gpt_neox", kAllBiases, "mlp.dense_h_to_4h", "mlp.dense_4h_to_h", "attention", "query_key_value",
     "attention.dense", "gpt_neox.layers"},
    {"falcon bloom", 0, "mlp.dense_h_to_4h", "mlp.dense_4h_to_h", "self_attention", "query_key_value",
     "self_attention.dense", "transformer.h"},
    {"bert roberta", kAllBiases, "intermediate.dense", "output.dense", "attention.self", "query key value",
     "attention.output.dense", "encoder.layer"}};

class ConfigReader {
 public:
  ConfigReader(const Json& outer, const std::string& type, const Architecture& architecture)
      : outer_(outer), config_(language_section(outer)), type_(type), architecture_(architecture) {}

  Model read() {
    const std::string kinds = block_kinds();
    for (block_ = 0; block_ < std::ssize(kinds); ++block_) {
      prefix_ = formatted("{}.{}.", architecture_.blocks, block_);
      const char kind = kinds[block_];
      if (kind == 'm') add_mamba();
      if (kind == '*' || kind == ' ') add_attention();
      if (kind == 'e' || (kind == ' ' && has_experts())) {
        add_experts();
      } else if (kind == '-' || kind == ' ') {
        const int64_t stated =
            optional_size(config_, {"intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size"});
        const bool has_default = !contains(architecture_.up, "proj");
        add_mlp(architecture_.up, architecture_.down,
                stated > 0    ? stated
                : has_default ? 4 * hidden_
                              : size({"intermediate_size"}),
                hidden_);
      }
    }
    prefix_ = "";
    add_head();
    if (&config_ != &outer_ || outer_.contains("vision_config"))
      model_.remarks.emplace_back("only its language model is read");
    if (flag({"add_cross_attention"}, false)) model_.remarks.emplace_back("its cross-attention is left out");
    if (type_ == "gpt_oss")
      model_.dtype = "bf16";  // Its config names none, and its weights come in no other.
    return std::move(model_);
  }

 private:
  int64_t size(Keys keys) const { return required_size(config_, keys); }

  // A letter for each block. In Nemotron-H a block is only Mamba (m), attention (*), an MLP (-) or experts
  // (e).
  std::string block_kinds() const {
    if (type_ != "nemotron_h")
      return std::string(required_size(config_, {"num_hidden_layers", "n_layer"}, kMaxBlocks), ' ');
    std::string kinds;
    for (const Json& kind : member(config_, "layers_block_type")) {
      const bool is_mamba = kind == "mamba" || kind == "linear_attention";
      kinds += is_mamba                                   ? 'm'
               : kind == "moe"                            ? 'e'
               : kind == "mlp"                            ? '-'
               : contains(scalar_text(kind), "attention") ? '*'
                                                          : '?';
    }
    if (kinds.empty()) kinds = first_text(config_, {"hybrid_override_pattern"});
    if (kinds.empty() || std::ssize(kinds) > kMaxBlocks || kinds.find_first_not_of("m*-e") != kNowhere)
      fail(Cause::kBadInput, "hybrid_override_pattern is {}; expected M, *, - or E for each block",
           in_quotes(kinds));
    return kinds;
  }

  bool flag(Keys keys, bool otherwise) const {
    for (const std::string_view key : keys) {
      if (member(config_, key).is_boolean()) return member(config_, key).get<bool>();
    }
    return otherwise;
  }

  bool has_bias(Bias which) const {
    const bool usual =
        flag({"use_bias", "enable_bias", "bias"}, (architecture_.biases & which) != 0 || type_ == "bloom");
    if (which == kMlpBias) return flag({"mlp_bias"}, usual);
    if (type_.starts_with("qwen2")) return which == kQkvBias && flag({"qkv_bias"}, true);
    return flag({"attention_bias"}, usual);
  }

  Layer& add(std::string_view name, int64_t n, int64_t k, bool bias, Split split = Split::kNone) {
    const std::string whole = prefix_ + std::string(name);
    const bool joined = !model_.layers.empty() && model_.layers.back().name == whole;
    return model_.layers.emplace_back(Layer{whole, n, k, bias, split, block_, joined, type_ == "gpt2"});
  }

  int64_t window() const {
    const int64_t keys = plain_number(scalar_text(member(config_, "sliding_window"))).value_or(0);
    if (const Json& types = member(config_, "layer_types"); types.is_array() && block_ < std::ssize(types)) {
      const std::string kind = scalar_text(types[block_]);
      if (!is_one_of(kind, {"sliding_attention", "full_attention"}))
        fail(Cause::kBadInput, "layer_types has {}, which no {} has", in_quotes(kind), type_);
      return kind == "sliding_attention" ? keys : 0;
    }
    if (type_.starts_with("qwen"))
      return flag({"use_sliding_window"}, false) && block_ >= optional_size(config_, {"max_window_layers"})
                 ? keys
                 : 0;
    // The last block of each period has none.
    int64_t period = plain_number(scalar_text(member(config_, "sliding_window_pattern"))).value_or(0);
    if (period == 0) period = is_one_of(type_, {"gemma2", "gpt_oss"}) ? 2 : type_ == "gemma3" ? 6 : 0;
    return period > 0 && (block_ + 1) % period == 0 ? 0 : keys;
  }

  void add_attention() {
    const bool causal = !is_one_of(type_, {"bert", "roberta"}) || flag({"is_decoder"}, false);
    AttentionLayer layer{.name = prefix_ + std::string(architecture_.attention),
                         .heads = size({"num_attention_heads", "n_head"}),
                         .causal = causal,
                         .decodes = causal,
                         .window = window()};
    const std::pair<bool, const char*> extras[] = {
        {member(config_, "attn_logit_softcapping").is_number(), "soft-capped logits"},
        {flag({"alibi"}, type_ == "bloom"), "ALiBi"},
        {type_ == "gpt_oss", "sinks"}};
    for (const auto& [present, extra] : extras) {
      if (present) layer.extras.emplace_back(extra);
    }
    config_.contains("kv_lora_rank") ? add_low_rank_projections(layer) : add_projections(layer);
    add(architecture_.output, hidden_, layer.heads * layer.value_size, has_bias(kOutputBias), Split::kK);
    model_.attention.push_back(std::move(layer));
  }

  void add_projections(AttentionLayer& layer) {
    layer.kv_heads = optional_size(config_, {"num_key_value_heads", "num_kv_heads"});
    if (is_one_of(type_, {"falcon", "gpt_bigcode"}) && !flag({"new_decoder_architecture"}, false))
      layer.kv_heads = flag({"multi_query"}, true) ? 1 : layer.heads;
    if (layer.kv_heads == 0) layer.kv_heads = layer.heads;
    // These have a default of their own, which is not hidden / heads.
    const bool follows = !type_.starts_with("gemma") && !is_one_of(type_, {"qwen3", "qwen3_vl", "gpt_oss"}) &&
                         hidden_ % layer.heads == 0;
    const Keys keys = {"head_dim", "attention_head_dim", "kv_channels"};
    layer.head_size = layer.value_size =
        follows && optional_size(config_, keys) == 0 ? hidden_ / layer.heads : size(keys);
    const std::vector<std::string_view> names = words(architecture_.qkv, " ");
    for (size_t at = 0; at < 3; ++at) {
      add(formatted("{}.{}", architecture_.attention, names[at % names.size()]),
          (at == 0 ? layer.heads : layer.kv_heads) * layer.head_size, hidden_, has_bias(kQkvBias), Split::kN);
    }
  }

  // Every GPU computes the whole of the projections down to the low ranks.
  void add_low_rank_projections(AttentionLayer& layer) {
    const int64_t plain = size({"qk_nope_head_dim"});
    const int64_t rotary = optional_size(config_, {"qk_rope_head_dim"});
    const int64_t kv_rank = size({"kv_lora_rank"});
    const int64_t q_rank = optional_size(config_, {"q_lora_rank"});
    layer.kv_heads = layer.heads;
    layer.head_size = plain + rotary;
    layer.value_size = size({"v_head_dim"});
    if (q_rank > 0) add("self_attn.q_a_proj", q_rank, hidden_, has_bias(kQkvBias));
    add(q_rank > 0 ? "self_attn.q_b_proj" : "self_attn.q_proj", layer.heads * layer.head_size,
        q_rank > 0 ? q_rank : hidden_, false, Split::kN)
        .input = -1;
    add("self_attn.kv_a_proj_with_mqa", kv_rank + rotary, hidden_, has_bias(kQkvBias));
    add("self_attn.kv_b_proj", layer.heads * (plain + layer.value_size), kv_rank, false, Split::kN).input =
        -1;
  }

  void add_mamba() {
    const int64_t heads = size({"mamba_num_heads"});
    const int64_t inner = heads * size({"mamba_head_dim"});
    const int64_t states = size({"n_groups", "mamba_n_groups"}) * size({"ssm_state_size"});
    add("mixer.in_proj", 2 * inner + 2 * states + heads, hidden_, flag({"use_bias"}, false), Split::kN);
    add("mixer.out_proj", hidden_, inner, flag({"use_bias"}, false), Split::kK);
  }

  void add_mlp(std::string_view up, std::string_view down, int64_t inner, int64_t width) {
    for (const std::string_view name : words(up, " ")) add(name, inner, width, has_bias(kMlpBias), Split::kN);
    add(down, width, inner, has_bias(kMlpBias), Split::kK);
  }

  int64_t experts() const {
    const Keys keys = {"num_local_experts", "num_experts", "n_routed_experts"};
    const bool has_default = type_.ends_with("moe") || type_.starts_with("deepseek") ||
                             is_one_of(type_, {"mixtral", "gpt_oss", "kimi_k2"});
    const bool is_stated = std::ranges::any_of(keys, [&](auto key) { return config_.contains(key); });
    return has_default && !is_stated ? size(keys) : optional_size(config_, keys);
  }

  bool has_experts() const {
    const Json& dense = member(config_, "mlp_only_layers");
    const auto period = [&](const char* key) { return std::max<int64_t>(optional_size(config_, {key}), 1); };
    return experts() > 0 && block_ >= optional_size(config_, {"first_k_dense_replace"}) &&
           (block_ + 1) % period("decoder_sparse_step") == 0 && block_ % period("moe_layer_freq") == 0 &&
           std::count(dense.begin(), dense.end(), block_) == 0;
  }

  void add_experts() {
    const bool gated = type_ != "nemotron_h";
    const bool has_own_width = contains(type_, "_moe") || type_.starts_with("deepseek") || !gated;
    const int64_t inner = has_own_width ? size({"moe_intermediate_size"})
                                        : size({"moe_intermediate_size", "intermediate_size"});
    const std::string block_prefix = std::exchange(prefix_, prefix_ + (gated ? "mlp." : "mixer."));
    add(type_ == "gpt_oss" ? "router" : "gate", experts(), hidden_, type_ == "gpt_oss");

    const int64_t latent = optional_size(config_, {"moe_latent_size"});
    if (latent > 0) add("fc1_latent_proj", latent, hidden_, has_bias(kMlpBias));
    const size_t first = model_.layers.size();
    add_mlp(gated ? "experts.gate_up_proj experts.gate_up_proj" : "experts.up_proj", "experts.down_proj",
            inner, latent > 0 ? latent : hidden_);
    for (Layer& layer : std::span(model_.layers).subspan(first)) {
      layer.groups = experts();
      layer.rows.growth = static_cast<double>(experts_per_token(config_));
    }
    if (latent > 0) add("fc2_latent_proj", hidden_, latent, has_bias(kMlpBias));

    int64_t shared =
        optional_size(config_, {"shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"});
    if (shared == 0) shared = inner * optional_size(config_, {"n_shared_experts"});
    if (type_ == "qwen2_moe") add("shared_expert_gate", 1, hidden_, false);
    prefix_ += type_ == "qwen2_moe" ? "shared_expert." : "shared_experts.";
    if (shared > 0) add_mlp(gated ? "gate_proj up_proj" : "up_proj", "down_proj", shared, hidden_);
    prefix_ = block_prefix;
  }

  void add_head() {
    if (!has_vocabulary_head(outer_))
      return model_.remarks.push_back("only its blocks are read, and no head");
    int64_t vocabulary = optional_size(config_, {"vocab_size"});
    if (vocabulary == 0) vocabulary = optional_size(outer_, {"vocab_size"});
    if (vocabulary == 0)
      return model_.remarks.push_back("the config has no vocab_size, so the head is left out");

    const bool is_encoder = is_one_of(type_, {"bert", "roberta"});
    if (is_encoder) add("lm_head.dense", hidden_, hidden_, true);
    const int64_t stated = optional_size(config_, {"word_embed_proj_dim"});
    const int64_t width = stated > 0 ? stated : hidden_;
    if (width != hidden_) add("model.decoder.project_in", hidden_, width, false);
    if (width != hidden_) add("model.decoder.project_out", width, hidden_, false);
    Layer& head = add("lm_head", vocabulary, width, is_encoder || type_ == "phi", Split::kN);
    head.transposed = head.quantizable = false;
  }

  const Json& outer_;
  const Json& config_;
  const std::string& type_;
  const Architecture& architecture_;
  const int64_t hidden_ = size({"hidden_size", "n_embd", "n_embed"});
  int64_t block_ = 0;
  std::string prefix_;  // Of the names of the layers that are being added.
  Model model_;
};

}  // namespace

int64_t experts_per_token(const Json& config) {
  return required_size(config,
                       {"num_experts_per_tok", "experts_per_token", "moe_topk", "moe_k", "top_k_experts"});
}

std::optional<Model> known_model(const Json& config) {
  std::string type = first_text(language_section(config), {"model_type"});
  if (type.ends_with("_text")) type.resize(type.size() - 5);
  for (const Architecture& architecture : kArchitectures) {
    if (std::ranges::count(words(architecture.types, " "), type) > 0)
      return ConfigReader(config, type, architecture).read();
  }
  return {};
}

}  // namespace tilehound::sources
