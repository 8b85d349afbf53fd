#include "sources/model_config.hpp"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

#include "sources/product.hpp"
#include "sources/text.hpp"

namespace tilehound::sources {
namespace {

// Products of two sizes stay far inside 64 bits.
constexpr int64_t kMaxConfigSize = 100'000'000;
constexpr int64_t kMaxLayers = 10'000;

using Names = std::initializer_list<std::string_view>;

// The first of `names` that is set; 0 if none is.
int64_t optional_size(const Json& config, Names names, int64_t largest = kMaxConfigSize) {
  for (const std::string_view name : names) {
    const std::string text = scalar_text(member(config, name));
    if (!is_one_of(text, {"", "0", "0.0"})) return parse_count(name, text, largest);
  }
  return 0;
}

int64_t required_size(const Json& config, Names names, int64_t largest = kMaxConfigSize) {
  const int64_t size = optional_size(config, names, largest);
  if (size == 0)
    fail(Cause::kBadInput, "the config has no {}; add it, or list the layers in a CSV", *names.begin());
  return size;
}

std::string first_text(const Json& config, Names names) {
  for (const std::string_view name : names) {
    if (member(config, name).is_string()) return lowercase(scalar_text(member(config, name)));
  }
  return "";
}

bool flag_or(const Json& config, Names names, bool otherwise) {
  for (const std::string_view name : names) {
    if (member(config, name).is_boolean()) return member(config, name).get<bool>();
  }
  return otherwise;
}

std::optional<Architecture> known_architecture(std::string_view type) {
  if (type.ends_with("_text")) type.remove_suffix(5);
  if (is_one_of(type, {"llama", "mistral", "mixtral", "qwen3", "qwen3_moe", "qwen3_vl", "qwen3_vl_moe",
                       "gemma", "gemma2", "gemma3", "phi3", "granite", "olmo2", "olmoe", "cohere",
                       "deepseek_v2", "deepseek_v3", "kimi_k2"})) {
    return Architecture{};
  }
  if (is_one_of(type, {"qwen2", "qwen2_moe", "qwen2_vl", "qwen2_5_vl"}))
    return Architecture{.qkv_bias = true};
  if (is_one_of(type, {"falcon", "nemotron", "nemotron_h"})) return Architecture{.gated = false};
  if (type == "gpt_oss") return Architecture{.qkv_bias = true, .output_bias = true, .mlp_bias = true};
  if (is_one_of(type, {"gpt2", "gpt_neox", "gpt_bigcode", "opt", "phi", "bloom", "starcoder2", "bert",
                       "roberta"})) {
    return Architecture{.gated = false,
                        .qkv_bias = true,
                        .output_bias = true,
                        .mlp_bias = true,
                        .weights_transposed = type == "gpt2",
                        .encoder = is_one_of(type, {"bert", "roberta"})};
  }
  return {};
}

void describe_architecture(const Json& config, ModelConfig& model) {
  const std::string type = first_text(config, {"model_type"});
  Architecture& architecture = model.architecture;
  if (const std::optional<Architecture> known = known_architecture(type)) {
    architecture = *known;
  } else {
    const std::string activation =
        first_text(config, {"hidden_act", "hidden_activation", "activation_function"});
    architecture.gated = !contains(activation, "gelu") && !contains(activation, "relu");
    model.remarks.push_back(
        formatted("model_type {} is not known, so standard attention and {} MLP are assumed", in_quotes(type),
                  architecture.gated ? "a gated" : "an ungated"));
  }
  const Names everywhere = {"use_bias", "enable_bias", "bias"};
  const auto bias = [&](Names own, bool usual) {
    return flag_or(config, own, flag_or(config, everywhere, usual));
  };
  architecture.qkv_bias = bias({"qkv_bias", "use_qkv_bias", "attention_bias"}, architecture.qkv_bias);
  // Qwen2's output projection has none, whatever the config says.
  architecture.output_bias = !type.starts_with("qwen2") && bias({"attention_bias"}, architecture.output_bias);
  architecture.mlp_bias = bias({"mlp_bias"}, architecture.mlp_bias);
}

void describe_blocks(const Json& sizes, ModelConfig& model) {
  model.scales = "block";
  if (sizes != Json::array({128, 128})) model.quantization += " (in blocks other than 128 by 128)";
}

// compressed-tensors gives each group of layers a scheme. It is FP8 only if all have the same one.
void describe_compressed_tensors(const Json& groups, ModelConfig& model) {
  const auto scheme_of = [](const Json& group) {
    return std::tie(member(group, "weights"), member(group, "input_activations"));
  };
  const auto is_float8 = [](const Json& part) {
    return first_text(part, {"type"}) == "float" && scalar_text(member(part, "num_bits")) == "8";
  };
  if (!groups.is_object() || groups.empty()) return;
  const auto scheme = scheme_of(groups.front());
  const auto& [weights, inputs] = scheme;
  if (!is_float8(weights) || !is_float8(inputs) ||
      std::ranges::any_of(groups, [&](const Json& group) { return scheme_of(group) != scheme; })) {
    return;
  }
  const std::string strategy = first_text(weights, {"strategy"});
  if (!is_one_of(strategy, {"", "tensor", "channel", "block"})) return;
  model.quantization = "e4m3";
  model.scales = strategy == "channel" || first_text(inputs, {"strategy"}) == "token" ? "row" : "tensor";
  if (strategy == "block") describe_blocks(member(weights, "block_structure"), model);
}

void describe_format(const Json& quantization, ModelConfig& model) {
  const std::string method = first_text(quantization, {"fmt", "quant_algo", "quant_method"});
  model.quantization = known_dtype(method).value_or(method.empty() ? "quantised" : method);
  if (is_one_of(method, {"fbgemm_fp8", "fp8_per_channel_per_token"})) {
    model.quantization = "e4m3";
    model.scales = "row";
  } else if (!is_fp8_name(model.quantization)) {
    describe_compressed_tensors(member(quantization, "config_groups"), model);
  } else if (const Json& sizes = member(quantization, "weight_block_size"); !sizes.is_null()) {
    describe_blocks(sizes, model);
  }
}

const Json& quantization_of(const Json& outer, const Json& config) {
  if (config.contains("quantization_config")) return member(config, "quantization_config");
  return member(outer, outer.contains("quantization_config") ? "quantization_config" : "compression_config");
}

void describe_types(const Json& outer, const Json& config, ModelConfig& model) {
  model.dtype = first_text(config, {"dtype", "torch_dtype"});
  if (model.dtype.empty()) model.dtype = first_text(outer, {"dtype", "torch_dtype"});
  // Its config names no type, and its weights are published in no other.
  if (model.dtype.empty() && first_text(config, {"model_type"}) == "gpt_oss") model.dtype = "bf16";

  if (const Json& quantization = quantization_of(outer, config); quantization.is_object())
    describe_format(quantization, model);
}

void describe_attention(const Json& config, ModelConfig& model) {
  model.heads = required_size(config, {"num_attention_heads", "n_head", "n_heads", "num_heads"});
  model.kv_heads = optional_size(config, {"num_key_value_heads", "num_kv_heads", "multi_query_group_num"});
  const std::string type = first_text(config, {"model_type"});
  if (flag_or(config, {"multi_query"}, is_one_of(type, {"falcon", "gpt_bigcode"})) &&
      !flag_or(config, {"new_decoder_architecture"}, false)) {
    model.kv_heads = 1;
  }
  if (model.kv_heads == 0) model.kv_heads = model.heads;

  if (const int64_t rank = optional_size(config, {"kv_lora_rank"})) {
    model.latent = {.q_rank = optional_size(config, {"q_lora_rank"}),
                    .kv_rank = rank,
                    .plain_dim = required_size(config, {"qk_nope_head_dim"}),
                    .rotary_dim = optional_size(config, {"qk_rope_head_dim"}),
                    .value_dim = required_size(config, {"v_head_dim"})};
    return;
  }
  model.head_dim = optional_size(config, {"head_dim", "attention_head_dim", "kv_channels"});
  if (model.head_dim > 0) return;
  // These leave out a head_dim that is at their own default, which is not hidden / heads.
  if (type.starts_with("gemma") || model.hidden % model.heads != 0) {
    fail(Cause::kBadInput, "the config has no head_dim, and it does not follow from hidden_size; add it");
  }
  model.head_dim = model.hidden / model.heads;
}

int64_t count_window_layers(const Json& config, int64_t layers) {
  if (const Json& types = member(config, "layer_types"); types.is_array() && !types.empty()) {
    return std::ranges::count(types, "sliding_attention", scalar_text);
  }
  const std::string type = first_text(config, {"model_type"});
  if (type.starts_with("qwen")) {  // The first max_window_layers have none.
    if (!flag_or(config, {"use_sliding_window"}, false)) return 0;
    return std::max<int64_t>(layers - optional_size(config, {"max_window_layers"}), 0);
  }
  // The last layer of each period has none.
  int64_t period = plain_number(scalar_text(member(config, "sliding_window_pattern"))).value_or(0);
  if (period == 0) period = type == "gemma2" ? 2 : type.starts_with("gemma3") ? 6 : 0;
  return period > 0 ? layers - layers / period : layers;
}

void describe_masks(const Json& config, ModelConfig& model) {
  const auto is_set = [&](const char* key) {
    return !is_one_of(scalar_text(member(config, key)), {"", "false"});
  };
  model.window = plain_number(scalar_text(member(config, "sliding_window"))).value_or(0);
  if (model.window > 0) model.window_layers = count_window_layers(config, model.attention_layers);

  const std::string type = first_text(config, {"model_type"});
  const std::pair<bool, const char*> extras[] = {{is_set("attn_logit_softcapping"), "soft-capped logits"},
                                                 {is_set("attention_chunk_size"), "chunks"},
                                                 {is_set("alibi") || type == "bloom", "ALiBi"},
                                                 {type == "gpt_oss", "sinks"}};
  for (const auto& [present, extra] : extras) {
    if (present) model.attention_remarks.push_back(formatted("its attention is read without its {}", extra));
  }
}

// Counts the layers with attention, and returns how many have an MLP of either kind.
int64_t count_layers(const Json& config, int64_t layers, ModelConfig& model) {
  std::map<std::string, int64_t> unknown;
  int64_t mlp_layers = layers;
  const Json& types = member(config, config.contains("layer_types") ? "layer_types" : "layers_block_type");
  if (const std::string pattern = first_text(config, {"hybrid_override_pattern"}); !pattern.empty()) {
    // Each letter is a layer that is only attention, only an MLP, or only Mamba.
    model.attention_layers = std::ranges::count(pattern, '*');
    model.experts.layers = std::ranges::count(pattern, 'e');
    mlp_layers = std::ranges::count(pattern, '-') + model.experts.layers;
    for (const char c : pattern) {
      if (c != '*' && c != '-' && c != 'e') ++unknown[c == 'm' ? "Mamba" : std::string(1, c)];
    }
  } else if (types.is_array() && !types.empty()) {
    for (const Json& item : types) {
      const std::string type = lowercase(scalar_text(item));
      ++(contains(type, "attention") && !contains(type, "linear") ? model.attention_layers : unknown[type]);
    }
  } else if (const int64_t period = optional_size(config, {"full_attention_interval", "attn_layer_period"})) {
    model.attention_layers = layers / period;
    if (period > 1)
      unknown[config.contains("attn_layer_period") ? "Mamba" : "linear_attention"] = layers - layers / period;
  } else if (contains(first_text(config, {"model_type"}), "mamba")) {
    unknown["Mamba"] = layers;
    mlp_layers = 0;
  } else {
    model.attention_layers = layers;
    if (config.contains("mamba_d_state")) unknown["Mamba"] = layers;
  }
  for (const auto& [kind, count] : unknown) {
    model.remarks.push_back(
        formatted("{} layers of kind {} are not understood, and are left out", count, in_quotes(kind)));
  }
  return mlp_layers;
}

int64_t count_expert_layers(const Json& config, int64_t layers) {
  const int64_t first = optional_size(config, {"first_k_dense_replace", "num_dense_layers"});
  const int64_t step =
      optional_size(config, {"decoder_sparse_step", "interleave_moe_layer_step", "expert_layer_period"});
  // Either a period, or a 0 or 1 for each layer.
  const Json& frequency = member(config, "moe_layer_freq");
  const int64_t period = frequency.is_array() ? 0 : optional_size(config, {"moe_layer_freq"});
  std::vector<bool> dense(layers);
  for (const Json& layer : member(config, "mlp_only_layers")) {
    if (layer.is_number_unsigned() && layer.get<size_t>() < dense.size()) dense[layer.get<size_t>()] = true;
  }
  int64_t count = 0;
  for (int64_t layer = first; layer < layers; ++layer) {
    const auto at = static_cast<size_t>(layer);
    if (frequency.is_array() && at < frequency.size() && scalar_text(frequency[at]) == "0") continue;
    count += !dense[at] && (step == 0 || (layer + 1) % step == 0) && (period == 0 || layer % period == 0);
  }
  return count;
}

void describe_mlp(const Json& config, int64_t layers, ModelConfig& model) {
  model.inner = optional_size(config, {"intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size", "d_ff"});
  if (model.inner == 0 && !model.architecture.gated) model.inner = 4 * model.hidden;

  Experts& experts = model.experts;
  experts.count =
      optional_size(config, {"num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts"});
  if (experts.count > 1) {
    if (!config.contains("hybrid_override_pattern")) experts.layers = count_expert_layers(config, layers);
    experts.per_token = optional_size(config, {"num_experts_per_tok", "experts_per_token", "moe_topk",
                                               "moe_k", "moe_top_k", "top_k_experts"});
    experts.inner =
        required_size(config, {"moe_intermediate_size", "expert_intermediate_size", "intermediate_size"});
    experts.shared_inner =
        optional_size(config, {"shared_expert_intermediate_size", "moe_shared_expert_intermediate_size",
                               "shared_intermediate_size"});
    if (experts.shared_inner == 0) {
      experts.shared_inner =
          experts.inner * optional_size(config, {"n_shared_experts", "num_shared_experts"});
    }
    // Llama 4 gives its dense layers a size of their own, and has one shared expert.
    if (const int64_t dense_inner = optional_size(config, {"intermediate_size_mlp"})) {
      model.inner = dense_inner;
      experts.shared_inner = experts.inner;
    }
  } else {
    experts.layers = 0;
  }
  model.dense_layers = layers - experts.layers;
  if (model.dense_layers > 0 && model.inner == 0) model.inner = required_size(config, {"intermediate_size"});
}

// A model that also sees or hears keeps its language model in a section of its own.
const Json& language_section(const Json& config) {
  for (const char* key : {"text_config", "llm_config", "language_config"}) {
    if (member(config, key).is_object()) return member(config, key);
  }
  return config;
}

}  // namespace

ModelConfig describe_model(const Json& outer) {
  const Json& config = language_section(outer);
  if (flag_or(config, {"is_encoder_decoder"}, false)) {
    fail(Cause::kBadInput,
         "encoder-decoder models are not understood; record a run with CUBLASLT_LOG_LEVEL=2");
  }
  ModelConfig model;
  model.hidden = required_size(config, {"hidden_size", "n_embd", "n_embed", "d_model"});
  const int64_t layers =
      required_size(config, {"num_hidden_layers", "n_layer", "n_layers", "num_layers"}, kMaxLayers);
  model.vocabulary = optional_size(config, {"vocab_size", "padded_vocab_size"});
  if (model.vocabulary == 0) model.vocabulary = optional_size(outer, {"vocab_size"});
  if (model.vocabulary == 0)
    model.remarks.emplace_back("the config has no vocab_size, so the head is left out");

  describe_architecture(config, model);
  describe_types(outer, config, model);
  const int64_t mlp_layers = count_layers(config, layers, model);
  if (model.attention_layers > 0) {
    describe_attention(config, model);
    describe_masks(config, model);
  }
  if (mlp_layers > 0) describe_mlp(config, mlp_layers, model);
  describe_spared_layers(quantization_of(outer, config), layers, model);

  for (const char* part : {"vision_config", "audio_config", "index_n_heads", "num_nextn_predict_layers"}) {
    if (!is_one_of(scalar_text(member(outer, part)), {"", "0"})) {
      model.remarks.push_back(formatted("the layers of {} are not understood, and are left out", part));
    }
  }
  return model;
}

}  // namespace tilehound::sources
