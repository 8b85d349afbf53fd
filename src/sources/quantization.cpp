#include "sources/quantization.hpp"

#include <fnmatch.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <regex>

#include "ops/gemm/shape.hpp"
#include "sources/text.hpp"

namespace tilehound::sources {
namespace {

Json quantization_settings(const Json& config, const std::filesystem::path& folder) {
  for (const Json* settings :
       {&member(language_section(config), "quantization_config"), &member(config, "quantization_config"),
        &member(config, "compression_config")}) {
    if (settings->is_object()) return *settings;
  }
  const std::filesystem::path file = folder / "hf_quant_config.json";
  std::error_code ignored;
  if (!std::filesystem::exists(file, ignored)) return {};
  const Json whole = read_json_file(file);
  const Json& settings = whole.contains("quantization") ? member(whole, "quantization") : whole;
  return member(settings, "quant_algo").is_null() ? Json() : settings;  // Null: only the cache is quantised.
}

// ".layers.3.mlp.", without the wrappers that a checkpoint and a library name differently.
std::string dotted(std::string_view name) {
  std::string result = ".";
  for (const std::string_view part : words(name, ".")) {
    if (!is_one_of(part, {"model", "language_model", "backbone", "transformer"}))
      result += formatted("{}.", part);
  }
  return result;
}

// A checkpoint may keep each expert apart, and its gate apart from its up projection.
std::vector<std::string> checkpoint_names(const Layer& layer) {
  if (layer.groups == 0) return {layer.name};
  const std::string_view experts = parent_of(layer.name);
  const bool is_down = contains(leaf_of(layer.name), "down");
  return {
      layer.name, std::string(experts), formatted("{}.0.{}", experts, is_down ? "down_proj" : "up_proj"),
      formatted("{}.block_sparse_moe.experts.0.{}", parent_of(parent_of(experts)), is_down ? "w2" : "w1")};
}

// As first_text, also of a boolean or a number. 4.0 is "4".
std::string first_scalar(const Json& object, std::initializer_list<std::string_view> keys) {
  for (const std::string_view key : keys) {
    const std::string text = lowercase(scalar_text(member(object, key)));
    if (!text.empty()) return text.substr(0, text.size() - (text.ends_with(".0") ? 2 : 0));
  }
  return "";
}

// A group of -1 is a whole row. Empty `bits` are 4, and an empty `group` is a row or 128.
WeightFormat integer_weights(const std::string& bits, const std::string& group, bool has_zeros) {
  if (!is_one_of(bits, {"", "4"})) return {formatted("{}-bit integer", bits)};
  const int64_t size =
      is_one_of(group, {"", "-1"}) ? 128 : parse_count("group_size", group, gemm::kMaxExtent);
  if (size % 32 != 0) return {formatted("int4 (in groups of {})", size)};
  const char* grain = size % 128 == 0 ? "" : size % 64 == 0 ? "_g64" : "_g32";
  return {.packing = formatted("int4{}{}", grain, has_zeros ? "_zeros" : "")};
}

WeightFormat fp8_factors(const Json& block_sizes, const std::string& dtype, const char* other_scales) {
  if (block_sizes.is_null()) return {dtype, other_scales};
  const auto is_128 = [](const Json& size) { return is_one_of(scalar_text(size), {"128", "128.0"}); };
  const bool is_square =
      block_sizes.size() == 2 && std::all_of(block_sizes.begin(), block_sizes.end(), is_128);
  return {is_square ? dtype : dtype + " (in blocks other than 128 by 128)", "block"};
}

// GPTQModel writes both methods, and takes each one's spellings for the other.
WeightFormat gptq_or_awq_weights(const Json& settings) {
  const std::string group = first_scalar(settings, {"group_size", "q_group_size"});
  const std::string symmetric = first_scalar(settings, {"sym"});
  const bool has_zeros = symmetric.empty() ? first_text(settings, {"quant_method"}) == "awq" &&
                                                 first_scalar(settings, {"zero_point"}) != "false"
                                           : symmetric == "false";
  WeightFormat format = integer_weights(first_scalar(settings, {"bits", "w_bit", "wbits"}), group, has_zeros);
  format.reorders =
      member(settings, "desc_act") == true && member(settings, "static_groups") != true && group != "-1";
  return format;
}

// One of compressed-tensors' config groups. Only FP8 weights are multiplied by quantised inputs.
WeightFormat compressed_weights(const Json& group, bool is_sparse) {
  const auto type_of = [](const Json& part) {
    return first_text(part, {"type"}) + first_scalar(part, {"num_bits"});
  };
  const Json& weights = member(group, "weights");
  const Json& inputs = member(group, "input_activations");
  if (!weights.is_object()) return {group.is_object() ? "" : "compressed-tensors"};
  const std::string size = first_scalar(weights, {"group_size"});
  if (first_text(weights, {"type"}) != "float") {
    WeightFormat format =
        integer_weights(weights.contains("num_bits") ? first_scalar(weights, {"num_bits"}) : "8", size,
                        member(weights, "symmetric") == false);
    format.reorders = is_one_of(first_scalar(weights, {"actorder"}), {"group", "dynamic", "true"});
    return format;
  }
  if (type_of(weights) == "float4" && is_one_of(size, {"16", "32"}))
    return {.packing = size == "16" ? "nvfp4" : "mxfp4"};
  const std::string strategy = first_text(weights, {"strategy"});
  if (type_of(weights) != "float8" || !is_one_of(strategy, {"", "tensor", "channel", "block"}))
    return {formatted("{} (by {})", type_of(weights), strategy)};

  const bool by_row = strategy == "channel" || first_text(inputs, {"strategy"}) == "token";
  WeightFormat format = fp8_factors(strategy == "block" ? member(weights, "block_structure") : Json(), "e4m3",
                                    by_row ? "row" : "tensor");
  if (format.dtype != "e4m3") return format;
  if (type_of(inputs) != "float8") return {.packing = strategy == "block" ? "fp8_block" : "fp8"};
  if (is_sparse && strategy != "block") format.packing = "2:4";
  return format;
}

WeightFormat modelopt_weights(const Json& settings) {
  const std::string algorithm = first_text(settings, {"quant_algo"});
  if (algorithm == "fp8_per_channel_per_token") return {"e4m3", "row"};
  if (algorithm == "fp8_pb_wo") return {.packing = "fp8_block"};
  if (is_one_of(algorithm, {"nvfp4", "w4a16_nvfp4", "nvfp4_awq"}))
    return {.packing = "nvfp4", .prescales = algorithm == "nvfp4_awq"};
  if (is_one_of(algorithm, {"mxfp4", "w4a16_mxfp4", "w4a8_mxfp4_fp8"})) return {.packing = "mxfp4"};
  if (algorithm != "w4a16_awq") return {algorithm == "fp8" ? "e4m3" : algorithm};
  WeightFormat format = integer_weights("4", first_scalar(settings, {"group_size"}), false);
  format.prescales = true;
  return format;
}

WeightFormat other_weights(const Json& settings) {
  const std::string method = first_text(settings, {"fmt", "quant_method"});
  if (is_one_of(method, {"mxfp4", "nvfp4"})) return {.packing = method};
  if (method == "fbgemm_fp8") return {"e4m3", "row"};
  const std::string dtype = known_dtype(method).value_or(method.empty() ? "quantised" : method);
  return fp8_factors(is_fp8_name(dtype) ? member(settings, "weight_block_size") : Json(), dtype, "");
}

}  // namespace

Quantization::Quantization(const Json& config, const std::filesystem::path& folder) {
  const Json settings = quantization_settings(config, folder);
  if (!settings.is_object()) return;
  for (const char* list :
       {"modules_to_not_convert", "ignore", "ignored_layers", "exclude_modules", "llm_int8_skip_modules"}) {
    for (const Json& item : member(settings, list)) add_rule(scalar_text(item), {});
  }
  const std::string method = first_text(settings, {"quant_method"});
  loader_ = Loader::kPacking;
  if (!member(settings, "quant_algo").is_null()) {
    read_modelopt(settings);
  } else if (is_one_of(method, {"gptq", "awq"})) {
    read_gptq_or_awq(settings);
  } else if (settings.contains("config_groups") || settings.contains("sparsity_config")) {
    read_compressed_tensors(settings);
    // Its tools list each linear layer that they leave out. A tied head is the embedding's.
    has_head_ = !member(settings, "ignore").empty() && member(config, "tie_word_embeddings") != true;
  } else {
    format_ = other_weights(settings);
    const bool has_dynamic_f32_scales = first_text(settings, {"activation_scheme"}) != "static" &&
                                        first_text(settings, {"scale_fmt"}) != "ue8m0";
    if (method != "mxfp4")
      loader_ = method == "fp8" && has_dynamic_f32_scales ? Loader::kBlockFp8 : Loader::kOther;
  }
  // DeepSeek's FP4 experts have a power of two for each 32 values.
  if (const auto dtype = known_dtype(first_text(config, {"expert_dtype"})); dtype && *dtype != format_.dtype)
    expert_format_ = *dtype == "e2m1" ? WeightFormat{.packing = "mxfp4"} : WeightFormat{*dtype};
}

// GPTQModel's `dynamic` maps regular expressions to other settings, and those after "-:" to none.
void Quantization::read_gptq_or_awq(const Json& settings) {
  has_head_ = member(settings, "lm_head") == true;
  for (const auto& [pattern, changes] : member(settings, "dynamic").items()) {
    if (pattern.starts_with("-:")) add_rule("re:" + pattern.substr(2), {});
  }
  for (const auto& [pattern, changes] : member(settings, "dynamic").items()) {
    if (pattern.starts_with("-:") || !changes.is_object()) continue;
    Json changed = settings;
    changed.update(changes);
    add_rule("re:" + pattern.substr(pattern.starts_with("+:") ? 2 : 0), gptq_or_awq_weights(changed));
  }
  // Optimum may name the layers of a block that are quantised.
  const Json& chosen = member(settings, "modules_in_block_to_quantize");
  if (chosen.empty()) format_ = gptq_or_awq_weights(settings);
  for (const Json& step : chosen) {
    for (const Json& name : step) add_rule(scalar_text(name), gptq_or_awq_weights(settings));
  }
}

void Quantization::read_compressed_tensors(const Json& settings) {
  const Json& sparsity = member(settings, "sparsity_config");
  const bool is_sparse = first_text(sparsity, {"sparsity_structure"}) == "2:4";
  const Json& groups = member(settings, "config_groups");
  if (is_sparse && groups.empty()) {
    format_ = {.packing = "2:4"};
    for (const Json& item : member(sparsity, "ignore")) add_rule(scalar_text(item), {});
  }
  for (const Json& group : groups) {
    const WeightFormat format = compressed_weights(group, is_sparse);
    if (member(group, "targets").empty()) format_ = format;
    for (const Json& target : member(group, "targets")) {
      if (target == "Linear") {
        format_ = format;
      } else {
        add_rule(scalar_text(target), format);
      }
    }
  }
}

void Quantization::read_modelopt(const Json& settings) {
  const Json& layers = member(settings, "quantized_layers");
  if (layers.empty()) format_ = modelopt_weights(settings);
  has_head_ = !layers.empty();  // If they name it.
  for (const auto& [name, own] : layers.items()) named_[dotted(name)] = modelopt_weights(own);
}

// A module's name or a part of it, a glob, or a regular expression.
void Quantization::add_rule(const std::string& pattern, const WeightFormat& format) {
  constexpr size_t kLongest = 2000;
  if (!pattern.starts_with("re:") && pattern.find_first_of("\\(|^$") == kNowhere) {
    if (dotted(pattern) == ".") return;
    const auto matches = [glob = "*" + dotted(pattern) + "*"](const Name& name) {
      return fnmatch(glob.c_str(), name.dotted.c_str(), 0) == 0;
    };
    return rules_.push_back({matches, format});
  }
  try {
    if (pattern.size() > kLongest) throw std::regex_error(std::regex_constants::error_complexity);
    const std::regex expression(pattern.substr(pattern.starts_with("re:") ? 3 : 0));
    const auto matches = [expression](const Name& name) {
      return std::regex_search(name.whole, expression, std::regex_constants::match_continuous);
    };
    rules_.push_back({matches, format});
  } catch (const std::regex_error&) {
    fail(Cause::kBadInput, "its quantisation names the layers {}, which is no regular expression; correct it",
         in_quotes(pattern));
  }
}

WeightFormat Quantization::format_of(const Layer& layer) const {
  if (!layer.stored_format.empty())
    return format_.empty() || layer.stored_format != "e4m3" ? WeightFormat{layer.stored_format} : format_;
  if (is_router(layer) || leaf_of(layer.name) == "shared_expert_gate") return {};
  if (!(layer.quantizable || (has_head_ && leaf_of(layer.name) == "lm_head"))) return {};
  const std::vector<Name> names = mapped(checkpoint_names(layer), [](const std::string& name) {
    return Name{name, dotted(name)};
  });
  for (const Name& name : names) {
    if (const auto found = named_.find(name.dotted); found != named_.end()) return found->second;
  }
  for (const Rule& rule : rules_) {
    if (std::ranges::any_of(names, rule.matches)) return rule.format;
  }
  return layer.groups > 0 && !expert_format_.empty() ? expert_format_ : format_;
}

// As python/tilehound/_quantized and _fp8.py take layers. tests/python/test_tuning_models.py compares the
// two.
std::optional<WeightFormat> Quantization::under_optimize(const WeightFormat& stored) const {
  if (stored.empty()) return stored;
  const bool has_blocks = stored.scales == "block";
  if (loader_ == Loader::kBlockFp8 && stored.dtype == "e4m3" && has_blocks) return {{"e4m3", "dynamic"}};
  if (loader_ != Loader::kPacking) return std::nullopt;
  if (stored.dtype == "e4m3") return {{.packing = has_blocks ? "fp8_block" : "fp8"}};
  return stored.dtype.empty() ? std::optional(stored) : std::nullopt;
}

bool is_router(const Layer& layer) { return leaf_of(layer.name) == "gate" || contains(layer.name, "router"); }

}  // namespace tilehound::sources
