#include "sources/quantization.hpp"

#include <fnmatch.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <regex>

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
      layer.name, formatted("{}.0.{}", experts, is_down ? "down_proj" : "up_proj"),
      formatted("{}.block_sparse_moe.experts.0.{}", parent_of(parent_of(experts)), is_down ? "w2" : "w1")};
}

}  // namespace

Quantization::Quantization(const Json& config, const std::filesystem::path& folder) {
  const Json settings = quantization_settings(config, folder);
  if (!settings.is_object()) return;
  read_format(settings);
  expert_format_ = known_dtype(first_text(config, {"expert_dtype"})).value_or(format_);
  for (const char* list :
       {"modules_to_not_convert", "ignore", "ignored_layers", "exclude_modules", "llm_int8_skip_modules"}) {
    for (const Json& item : member(settings, list)) add_exemption(scalar_text(item));
  }
}

void Quantization::read_blocks(const Json& sizes) {
  scales_ = "block";
  if (sizes != Json::array({128, 128})) format_ += " (in blocks other than 128 by 128)";
}

// compressed-tensors gives each group of layers a scheme. It is FP8 only if all have the same one.
void Quantization::read_compressed_tensors(const Json& groups) {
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
  format_ = "e4m3";
  scales_ = strategy == "channel" || first_text(inputs, {"strategy"}) == "token" ? "row" : "tensor";
  if (strategy == "block") read_blocks(member(weights, "block_structure"));
}

void Quantization::read_format(const Json& settings) {
  const std::string method = first_text(settings, {"fmt", "quant_algo", "quant_method"});
  format_ = known_dtype(method).value_or(method.empty() ? "quantised" : method);
  if (is_one_of(method, {"fbgemm_fp8", "fp8_per_channel_per_token"})) {
    format_ = "e4m3";
    scales_ = "row";
  } else if (!is_fp8_name(format_)) {
    read_compressed_tensors(member(settings, "config_groups"));
  } else if (const Json& sizes = member(settings, "weight_block_size"); !sizes.is_null()) {
    read_blocks(sizes);
  }
}

// A module's name or a part of it, a glob, or a regular expression.
void Quantization::add_exemption(const std::string& pattern) {
  constexpr size_t kLongest = 2000;
  if (!pattern.starts_with("re:") && pattern.find_first_of("\\(|^$") == kNowhere) {
    if (dotted(pattern) == ".") return;
    exemptions_.emplace_back([glob = "*" + dotted(pattern) + "*"](const std::string& name) {
      return fnmatch(glob.c_str(), dotted(name).c_str(), 0) == 0;
    });
    return;
  }
  try {
    if (pattern.size() > kLongest) throw std::regex_error(std::regex_constants::error_complexity);
    const std::regex expression(pattern.substr(pattern.starts_with("re:") ? 3 : 0));
    exemptions_.emplace_back([expression](const std::string& name) {
      return std::regex_search(name, expression, std::regex_constants::match_continuous);
    });
  } catch (const std::regex_error&) {
    fail(Cause::kBadInput,
         "the layers that are not quantised include {}, which is no regular expression; correct it",
         in_quotes(pattern));
  }
}

std::string Quantization::format_of(const Layer& layer) const {
  if (!layer.stored_format.empty())
    return format_.empty() || layer.stored_format != "e4m3" ? layer.stored_format : format_;
  const bool is_router =
      is_one_of(leaf_of(layer.name), {"gate", "shared_expert_gate"}) || contains(layer.name, "router");
  if (format_.empty() || !layer.quantizable || is_router) return "";
  for (const std::string& name : checkpoint_names(layer)) {
    if (std::ranges::any_of(exemptions_, [&](const auto& matches) { return matches(name); })) return "";
  }
  return layer.groups > 0 ? expert_format_ : format_;
}

}  // namespace tilehound::sources
