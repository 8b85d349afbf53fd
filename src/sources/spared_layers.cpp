// The layers that a quantised model's config leaves in the model's own type.
#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <set>

#include "sources/model_config.hpp"
#include "sources/text.hpp"

namespace tilehound::sources {
namespace {

// A module's name, glob or regular expression, as the names that it has: "layers", "3", "mlp", "up_proj".
class ModulePattern {
 public:
  explicit ModulePattern(std::string_view text) : names_(words(text, ".*\\^$:+()|[]")) {
    const auto numbers = std::ranges::count_if(names_, starts_with_digit);
    if (const auto number = std::ranges::find_if(names_, starts_with_digit); numbers == 1)
      layer_ = plain_number(*number);
    is_clear_ = numbers == 0 || layer_;
  }

  bool has(std::initializer_list<std::string_view> wanted) const {
    return std::ranges::any_of(names_, [&](std::string_view name) { return is_one_of(name, wanted); });
  }
  bool mentions(std::string_view part) const {
    return std::ranges::any_of(names_, [&](std::string_view name) { return contains(name, part); });
  }
  bool ends_with(std::string_view name) const { return !names_.empty() && names_.back() == name; }
  bool is_whole_layer() const { return layer_ && starts_with_digit(names_.back()); }
  // It is for one layer, or for all.
  bool is_clear() const { return is_clear_; }
  const std::optional<int64_t>& layer() const { return layer_; }

 private:
  std::vector<std::string_view> names_;
  std::optional<int64_t> layer_;
  bool is_clear_ = true;
};

enum Part { kAttentionFirst, kAttentionLast, kMlpFirst, kMlpLast, kParts };

std::array<bool, kParts> parts_named(const ModulePattern& pattern) {
  const bool attention = pattern.is_whole_layer() || pattern.ends_with("self_attn");
  const bool mlp = pattern.is_whole_layer() || pattern.ends_with("mlp");
  // Servers run Q, K and V as one product, and so keep them in one type.
  return {attention || pattern.has({"q_proj", "k_proj", "v_proj", "qkv_proj"}),
          attention || pattern.has({"o_proj"}), mlp || pattern.has({"gate_proj", "up_proj", "gate_up_proj"}),
          mlp || pattern.has({"down_proj"})};
}

// What is not read as a quantised layer in any case.
bool is_of_no_concern(const ModulePattern& pattern) {
  const auto mentioned = [&](const char* part) { return pattern.mentions(part); };
  return pattern.has({"gate", "shared_expert_gate"}) ||
         std::ranges::any_of(std::array{"head", "embed", "norm", "router", "vis", "audio", "modal", "mtp"},
                             mentioned);
}

}  // namespace

void describe_spared_layers(const Json& quantization, int64_t layers, ModelConfig& model) {
  std::array<std::set<int64_t>, kParts> numbered;
  std::array<bool, kParts> everywhere{};
  std::vector<std::string> unclear;
  for (const char* list : {"modules_to_not_convert", "ignore", "ignored_layers", "exclude_modules"}) {
    for (const Json& item : member(quantization, list)) {
      const std::string text = scalar_text(item);
      const ModulePattern pattern(text);
      if (is_of_no_concern(pattern) || pattern.layer().value_or(0) >= layers) continue;
      const std::array<bool, kParts> parts = parts_named(pattern);
      const bool may_be_experts = model.experts.layers > 0 && (parts[kMlpFirst] || parts[kMlpLast]);
      if (!pattern.is_clear() || may_be_experts || std::ranges::count(parts, true) == 0) {
        unclear.push_back(text);
        continue;
      }
      for (size_t part = 0; part < kParts; ++part) {
        if (parts.at(part) && pattern.layer()) numbered.at(part).insert(*pattern.layer());
        everywhere.at(part) |= parts.at(part) && !pattern.layer();
      }
    }
  }
  const auto count = [&](Part part) { return everywhere.at(part) ? layers : std::ssize(numbered.at(part)); };
  model.spared_attention = {count(kAttentionFirst), count(kAttentionLast)};
  model.spared_mlp = {count(kMlpFirst), count(kMlpLast)};
  if (unclear.empty()) return;
  model.remarks.push_back(
      formatted("{} of the modules that are not quantised, such as {}, are read as if they were",
                unclear.size(), in_quotes(unclear.front())));
}

}  // namespace tilehound::sources
