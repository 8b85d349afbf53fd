// Chooses the reader for a model.
#include "sources/model.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "sources/model_problems.hpp"
#include "sources/text.hpp"

namespace tilehound::sources {
namespace {

std::string architecture_of(const Json& config) {
  const Json& names = member(config, "architectures");
  return names.is_array() && !names.empty() ? scalar_text(names.front()) : "CausalLM";
}

// The first reader that gives the whole model, or else one that gives a part.
Model read_layers(const Json& config, const std::filesystem::path& file, const Options& options) {
  std::vector<std::string> failures;
  const auto attempt = [&](const auto& reader) -> std::optional<Model> {
    try {
      return reader();
    } catch (const Error& failure) {
      failures.emplace_back(failure.what());
      return {};
    }
  };
  std::optional<Model> known = attempt([&] { return known_model(config); });
  const bool has_own_code = options.trust_remote_code && config.contains("auto_map");
  if (known && known->remarks.empty() && !has_own_code) return *known;
  if (std::filesystem::is_regular_file(file)) {
    if (auto traced = attempt([&] { return traced_model(file, options); })) return *traced;
  }
  if (known) {
    known->remarks.push_back(failures.empty() ? "the Python package, with transformers, reads the whole model"
                                              : failures.back());
    return *known;
  }
  if (file.filename() == "config.json") {
    if (auto stored = attempt([&] { return checkpoint_model(file.parent_path(), config); })) return *stored;
  }
  if (failures.empty()) {
    failures.emplace_back(
        "this program does not know it; use the tilehound command of the Python package, with transformers "
        "or diffusers installed, on the model's folder");
  }
  const std::string type =
      scalar_text(member(config, config.contains("model_type") ? "model_type" : "_class_name"));
  if (type.empty() && !language_section(config).contains("model_type"))
    fail(Cause::kBadInput, "the config has no model_type; add it, or list the layers in a CSV");
  fail(
      Cause::kBadInput,
      "the model type {} is not read: {}. Or name a folder that holds its safetensors files, or record a run",
      in_quotes(type), join(failures, "; "));
}

void mark_sampling_head(Model& model, const Json& config) {
  // Masked language models go by "LMHead" too.
  const bool decodes = model.attention.empty()
                           ? !contains(architecture_of(config), "LMHead")
                           : std::ranges::any_of(model.attention, &AttentionLayer::decodes);
  if (!decodes || !has_vocabulary_head(config) || contains(architecture_of(config), "Masked")) return;
  const auto vocabulary = plain_number(scalar_text(member(language_section(config), "vocab_size")));
  Layer* head = nullptr;
  for (Layer& layer : model.layers) {
    const bool is_named = leaf_of(layer.name) == "lm_head";
    if (is_named || (layer.n == vocabulary && !layer.quantizable)) head = &layer;
    if (is_named) break;
  }
  if (head != nullptr) head->samples = true;
}

// As python/tilehound/_decode/decoder.py reads the model that transformers builds from this config.
Decoding decoding_of(const Json& config) {
  const std::string type = first_text(config, {"model_type"});
  const bool output_norms = is_one_of(type, {"gemma2", "gemma3_text"});
  if (!output_norms &&
      !is_one_of(type, {"llama", "mistral", "qwen2", "qwen3", "phi3", "gemma", "mixtral", "qwen3_moe"}))
    return {formatted("a decoding step does not take the model type {}", in_quotes(type))};
  if (!architecture_of(config).ends_with("CausalLM") || member(config, "is_causal") == false ||
      member(config, "use_bidirectional_attention") == true)
    return {"a decoding step takes only a causal language model"};

  std::string activation = first_text(config, {output_norms ? "hidden_activation" : "hidden_act"});
  if (activation.empty()) activation = type.starts_with("gemma") ? "gelu_new" : "silu";
  const bool gelu = is_one_of(activation, {"gelu_pytorch_tanh", "gelu_python_tanh", "gelu_new"}) ||
                    (type == "gemma" && activation == "gelu");  // Its first configs mean the tanh form.
  if (!gelu && !is_one_of(activation, {"silu", "swish"}))
    return {formatted("a decoding step does not take the activation {}", in_quotes(activation))};
  return {"", gelu, output_norms};
}

}  // namespace

std::string_view parent_of(std::string_view name) {
  return name.substr(0, contains(name, ".") ? name.rfind('.') : 0);
}

std::string_view leaf_of(std::string_view name) { return name.substr(name.rfind('.') + 1); }

std::string first_text(const Json& object, std::initializer_list<std::string_view> keys) {
  for (const std::string_view key : keys) {
    if (member(object, key).is_string()) return lowercase(scalar_text(member(object, key)));
  }
  return "";
}

const Json& language_section(const Json& config) {
  for (const char* key : {"text_config", "llm_config", "language_config"}) {
    if (member(config, key).is_object()) return member(config, key);
  }
  return config;
}

bool has_vocabulary_head(const Json& config) {
  const std::string name = architecture_of(config);
  return name.ends_with("LM") || name.ends_with("Generation") || contains(name, "LMHead");
}

bool read_checkpoint(const std::filesystem::path& path, Collector& collector) {
  const std::optional<Model> model = checkpoint_model(path, Json());
  if (model) add_model(*model, Quantization(Json(), path), collector);
  return model.has_value();
}

void read_model(const Json& config, Collector& collector) {
  const std::filesystem::path file = collector.source();
  Model model = read_layers(config, file, collector.options());
  for (const Json* section : {&config, &language_section(config)}) {
    if (const std::string stated = first_text(*section, {"dtype", "torch_dtype"}); !stated.empty())
      model.dtype = stated;
  }
  mark_sampling_head(model, config);
  model.decoding = decoding_of(config);
  model.experts = experts_form_of(config);
  add_model(model, Quantization(config, file.parent_path()), collector);
}

Caller parse_caller(const std::string& text) {
  if (lowercase(text) == "server") return Caller::kServer;
  if (is_one_of(lowercase(text), {"optimize", "optimise"})) return Caller::kOptimize;
  fail(Cause::kBadInput, "--for is {}; expected server or optimize", in_quotes(text));
}

void warn_of_model_options(const Options& options, std::vector<std::string>& warnings) {
  if (options.tensor_parallel > 1 || options.separate_layers)
    warnings.emplace_back("--tp and separate layers apply only to a model");
  if (options.expert_parallel > 1) warnings.emplace_back("--ep applies only to a model");
  if (options.caller) warnings.emplace_back("--for applies only to a model");
  if (options.attention || options.decode)
    warnings.emplace_back("--attention, --decode and --context apply only to a model");
}

}  // namespace tilehound::sources
