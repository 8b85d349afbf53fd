// A model's layers from the headers of its safetensors files. Each is 8 bytes of length, then JSON such as
//   {"model.layers.0.mlp.up_proj.weight": {"dtype": "BF16", "shape": [704, 256], "data_offsets": [0,
//   360448]}}
#include <algorithm>
#include <fstream>
#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "ops/gemm/shape.hpp"
#include "sources/model.hpp"
#include "sources/text.hpp"

namespace tilehound::sources {
namespace {

struct StoredTensor {
  std::string dtype;
  std::vector<int64_t> shape;
};

using StoredTensors = std::map<std::string, StoredTensor>;

// An index leaves out the second copy of the weights that some folders hold.
std::set<std::filesystem::path> checkpoint_files(const std::filesystem::path& folder) {
  std::set<std::filesystem::path> present;
  std::set<std::filesystem::path> indexed;
  std::error_code ignored;
  if (std::filesystem::is_regular_file(folder, ignored)) return {folder};
  for (const auto& entry : std::filesystem::directory_iterator(folder / ".", ignored)) {
    const std::string name = entry.path().filename();
    if (name.ends_with(".safetensors") && !name.starts_with("adapter")) present.insert(folder / name);
    if (!name.ends_with(".safetensors.index.json")) continue;
    const Json index = read_json_file(folder / name);
    for (const Json& file : member(index, "weight_map")) indexed.insert(folder / scalar_text(file));
  }
  return indexed.empty() || present.empty() ? present : indexed;
}

void read_header(const std::filesystem::path& file, StoredTensors& tensors) {
  constexpr uint64_t kLongestHeader = 100'000'000;  // The format's own limit.
  std::ifstream stream(file, std::ios::binary);
  uint64_t length = 0;
  stream.read(reinterpret_cast<char*>(&length), sizeof length);
  std::string text(length > kLongestHeader ? 0 : length, ' ');
  if (!stream.read(text.data(), std::ssize(text)) || !text.starts_with('{'))
    fail(Cause::kBadInput, "{} is missing, or has no whole header; download it again",
         file.filename().string());
  const Json header = parse_object(text);
  for (const auto& [name, entry] : header.items()) {
    StoredTensor& tensor = tensors[name] = {lowercase(scalar_text(member(entry, "dtype")))};
    for (const Json& size : member(entry, "shape"))
      tensor.shape.push_back(
          size == 0 ? 0 : parse_count("a size of " + name, scalar_text(size), gemm::kMaxExtent));
  }
}

bool is_embedding(std::string_view module) {
  const std::string_view leaf = leaf_of(plain_number(leaf_of(module)) ? parent_of(module) : module);
  return (contains(leaf, "emb") && !contains(leaf, "proj") && leaf != "embed_out") ||
         is_one_of(leaf, {"wte", "wpe", "shared", "relative_attention_bias"});
}

// Nothing unless the tensor is the weight of a linear layer, or of a layer of all experts.
std::optional<Layer> stored_layer(const std::string& name, const StoredTensors& tensors, const Json& config) {
  const auto& [dtype, shape] = tensors.at(name);
  const std::string_view leaf = leaf_of(name);
  const bool stacked = shape.size() == 3 && contains(name, "experts") && !contains(leaf, "scale");
  if (leaf == "qweight" || leaf == "weight_packed" || leaf.ends_with("_blocks") ||
      (leaf == "weight" && is_one_of(dtype, {"u8", "i32"})))
    fail(Cause::kBadInput, "its weights are packed, so their headers do not give their shapes");
  if (!stacked && (shape.size() != 2 || leaf != "weight")) return {};
  Layer layer{.name = std::string(leaf == "weight" ? parent_of(name) : name),
              .n = shape[shape.size() - 2],
              .k = shape.back()};
  const auto bias = tensors.find(layer.name + (leaf == "weight" ? ".bias" : "_bias"));
  layer.bias = bias != tensors.end();
  if (!layer.bias && is_embedding(layer.name)) return {};
  layer.quantizable = !is_one_of(dtype, {"bf16", "f16", "f32"});
  if (layer.quantizable) layer.stored_format = known_dtype(dtype).value_or(dtype);
  // Cross-attention takes its queries from another tensor than its keys.
  const bool crosses = std::ranges::any_of(std::array{"cross", "encoder_attn", "EncDec", "attn2"},
                                           [&](const char* mark) { return contains(name, mark); });
  layer.input = crosses && contains(leaf_of(layer.name), "q") ? -1 : layer.k;

  // GPT-2's layers are [K, N], and so are the experts of some models.
  const int64_t hidden = plain_number(scalar_text(member(config, "hidden_size"))).value_or(0);
  const bool is_down = contains(leaf_of(layer.name), "down") || contains(leaf_of(layer.name), "output");
  layer.transposed =
      stacked ? (is_down ? layer.n != hidden && layer.k == hidden : layer.k != hidden && layer.n == hidden)
              : contains(first_text(config, {"model_type"}), "gpt2") && leaf_of(layer.name).starts_with("c_");
  if (layer.bias && !bias->second.shape.empty() && layer.n != layer.k)
    layer.transposed = bias->second.shape.back() == layer.k;
  if (layer.transposed) std::swap(layer.n, layer.k);
  if (stacked) layer.groups = shape[0];
  return layer;
}

// "mlp.experts.7.up_proj" becomes "mlp.experts.up_proj". False for any other layer.
bool drop_expert_number(std::string& name) {
  const std::string_view number = between(name, "experts.", '.').value_or("");
  if (!plain_number(number)) return false;
  name.erase(number.data() - name.data(), number.size() + 1);
  return true;
}

// A head that is tied to the embedding is not stored.
void add_tied_head(const StoredTensors& tensors, const Json& config, Model& model) {
  if (!has_vocabulary_head(config)) return;
  const int64_t vocabulary =
      plain_number(scalar_text(member(language_section(config), "vocab_size"))).value_or(0);
  if (std::ranges::count(model.layers, vocabulary, &Layer::n) > 0) return;
  for (const auto& [name, tensor] : tensors) {
    if (tensor.shape.size() == 2 && tensor.shape[0] == vocabulary)
      return model.layers.push_back(
          {.name = "lm_head", .n = vocabulary, .k = tensor.shape[1], .quantizable = false});
  }
}

}  // namespace

std::optional<Model> checkpoint_model(const std::filesystem::path& folder, const Json& config) {
  StoredTensors tensors;
  for (const std::filesystem::path& file : checkpoint_files(folder)) read_header(file, tensors);
  Model model{
      .remarks = {"it is read from its checkpoint, so each matrix counts as one product on every token"},
      .attention_remark = "a checkpoint does not show its attention"};
  std::map<std::string, size_t> experts;
  int64_t largest = 0;
  for (const auto& [name, tensor] : tensors) {
    std::optional<Layer> layer = stored_layer(name, tensors, language_section(config));
    if (!layer) continue;
    // A small layer, such as a router, may be kept in a wider type than the model.
    if (!layer->quantizable && layer->n * layer->k > largest) {
      largest = layer->n * layer->k;
      model.dtype = tensor.dtype;
    }
    const bool is_listed = drop_expert_number(layer->name);
    if (is_listed || layer->groups > 0)
      layer->rows.growth = static_cast<double>(experts_per_token(language_section(config)));
    const size_t place =
        is_listed ? experts.try_emplace(layer->name, model.layers.size()).first->second : model.layers.size();
    if (place == model.layers.size()) model.layers.push_back(*layer);
    model.layers[place].groups += is_listed;
  }
  if (model.layers.empty()) return {};
  add_tied_head(tensors, config, model);
  return model;
}

}  // namespace tilehound::sources
