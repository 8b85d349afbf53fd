#include "sources/matrices.hpp"

#include <algorithm>
#include <map>

#include "ops/gemm/packing.hpp"
#include "ops/gemm/shape.hpp"
#include "sources/product.hpp"
#include "sources/text.hpp"

namespace tilehound::sources {
namespace {

void add_rows(Matrix& first, const Layer& layer) {
  first.layer.n += layer.n;
  first.layer.bias |= layer.bias;
  if (!layer.joined) first.layer.name += formatted("+{}", leaf_of(layer.name));
}

// Empty for one that optimize does not fuse.
std::string gated_activation(const Model& model) {
  const std::string& name = model.experts.activation;
  if (name == "gelu_pytorch_tanh" || (name.empty() && model.decoding.gelu)) return "geglu_tanh";
  if (is_one_of(name, {"", "silu", "swish"})) return "swiglu";
  return name == "gelu" ? "geglu" : name == "relu" ? "reglu" : "";
}

bool are_a_pair(const Matrix& gate, const Matrix& up) {
  return !gate.gated && has_word(gate.layer.name, {"gate", "w1"}) && has_word(up.layer.name, {"up", "w3"}) &&
         parent_of(gate.layer.name) == parent_of(up.layer.name) && gate.layer.n == up.layer.n &&
         gate.layer.bias == up.layer.bias && gate.format.key() == up.format.key();
}

// A row that is one group, or a matrix that is one square, has the scales of a whole row.
std::string packing_for(const Layer& layer, std::string packing) {
  if (packing == "fp8_block" && std::max(layer.n, layer.k) <= kScaleBlock) return "fp8";
  for (const int group : {32, 64}) {
    const std::string grain = formatted("_g{}", group);
    if (contains(packing, grain) && layer.k <= group) packing.erase(packing.find(grain), grain.size());
  }
  return packing;
}

// Experts with an order each stay separate layers, which share the tokens.
void add_separate_experts(Matrix matrix, std::vector<Matrix>& matrices) {
  Layer& layer = matrix.layer;
  const int parts = matrix.gated ? 2 : 1;
  const auto calls = static_cast<size_t>(std::min(layer.rows.growth, static_cast<double>(layer.groups)));
  layer.n /= parts;
  layer.rows.growth /= static_cast<double>(layer.groups);
  layer.groups = 0;
  matrix.gated = false;
  matrices.insert(matrices.end(), parts * std::max<size_t>(calls, 1), matrix);
}

}  // namespace

bool has_word(std::string_view name, std::initializer_list<std::string_view> wanted) {
  return std::ranges::any_of(words(leaf_of(name), "_"), [&](auto word) { return is_one_of(word, wanted); });
}

std::vector<Matrix> server_matrices(const std::vector<Matrix>& layers, const Options& options) {
  GemmKind asked;
  gemm::set_epilogue(asked, options.epilogue);
  std::vector<Matrix> matrices;
  std::map<std::string, size_t> siblings;
  for (const Matrix& matrix : layers) {
    const Layer& layer = matrix.layer;
    const bool of_mlp = has_word(layer.name, {"gate", "up", "w1", "w3", "wi"});
    const bool of_attention =
        has_word(layer.name, {"q", "k", "v", "kv", "query", "key", "value", "wq", "wk", "wv"});
    size_t place = matrices.size() - layer.joined;
    if (!layer.joined && layer.input >= 0 &&
        (options.separate_layers ? of_mlp && asked.gated() : of_mlp || of_attention)) {
      const std::string key =
          formatted("{} {} {} {} {} {} {}", parent_of(layer.name), layer.input, of_mlp ? layer.n : 0,
                    static_cast<int>(layer.split), layer.transposed, layer.batch, matrix.format.key());
      place = siblings.try_emplace(key, place).first->second;
    }
    if (place == matrices.size() || (!layer.joined && matrices[place].layer.name == layer.name)) {
      matrices.push_back(matrix);
      continue;
    }
    add_rows(matrices[place], layer);
    matrices[place].gated = of_mlp;
  }
  for (Matrix& matrix : matrices) {
    if (matrix.gated && asked.gated())
      matrix.epilogue = (matrix.layer.bias && !asked.bias ? "bias+" : "") + options.epilogue;
  }
  return matrices;
}

std::vector<Matrix> optimized_matrices(const std::vector<Matrix>& layers, const Model& model,
                                       const Quantization& quantization, const std::string& dtype) {
  const std::string activation = known_dtype(dtype) == "f32" ? "" : gated_activation(model);
  std::vector<Matrix> joined;
  for (Matrix matrix : layers) {
    const Layer& layer = matrix.layer;
    const std::optional<WeightFormat> format = quantization.under_optimize(matrix.format);
    if (!format || is_router(layer) || layer.batch > 1) continue;
    matrix.format = *format;
    matrix.format.packing = packing_for(layer, format->packing);
    const bool is_fp8 = !format->dtype.empty();
    if (is_fp8 && layer.k % kScaleBlock != 0) continue;
    const bool is_pair = !layer.joined && !joined.empty() && are_a_pair(joined.back(), matrix);
    const bool fuses = !is_fp8 && !format->prescales && !activation.empty() &&
                       (format->packing.empty() || layer.n % packed::kStripRows == 0);
    if (!layer.joined && !(is_pair && (fuses || layer.groups > 0))) {
      joined.push_back(std::move(matrix));
      continue;
    }
    add_rows(joined.back(), layer);
    joined.back().gated |= is_pair;
    if (is_pair && layer.groups == 0) joined.back().epilogue = (layer.bias ? "bias+" : "") + activation;
  }

  std::vector<Matrix> matrices;
  for (const Matrix& matrix : joined) {
    const bool is_separate = matrix.layer.groups > 0 && matrix.format.reorders;
    is_separate ? add_separate_experts(matrix, matrices) : matrices.push_back(matrix);
  }
  return matrices;
}

std::string scales_for(const Matrix& matrix, int64_t rows) {
  constexpr int64_t kMostInScratch = 40 << 20;  // Elements, as in python/tilehound/_fp8.py.
  return matrix.format.scales == "dynamic" && rows > kMostInScratch / matrix.layer.k ? "block"
                                                                                     : matrix.format.scales;
}

}  // namespace tilehound::sources
