#include "sources/model_problems.hpp"

#include <algorithm>
#include <climits>
#include <cmath>
#include <map>
#include <set>

#include "ops/decode/problem.hpp"
#include "ops/gemm/shape.hpp"
#include "sources/attention.hpp"
#include "sources/text.hpp"

namespace tilehound::sources {
namespace {

// A server captures batches of up to so many single tokens. More are one prompt.
constexpr int64_t kLargestDecodeBatch = 512;
const std::vector<int64_t> kDefaultContexts = {4096};

int64_t size_at(const Extent& extent, int64_t tokens) {
  const double size = extent.growth * static_cast<double>(ceil_div(tokens, extent.step)) + extent.base;
  return std::llround(std::clamp(size, 1.0, 1e15));
}

// The cache keeps no more than a window.
int64_t cached_keys(const AttentionLayer& layer, int64_t context) {
  return layer.window > 0 ? std::min(context, layer.window) : context;
}

std::string extent_key(const Extent& extent) {
  return formatted("{} {} {}", extent.growth, extent.base, extent.step);
}

// "layers.*.mlp" for "layers.3.mlp".
std::string for_any_block(std::string_view name) {
  std::vector<std::string> parts;
  for (const std::string_view part : split(name, '.')) parts.emplace_back(plain_number(part) ? "*" : part);
  return join(parts, ".");
}

bool has_word(std::string_view name, std::initializer_list<std::string_view> wanted) {
  return std::ranges::any_of(words(leaf_of(name), "_"), [&](auto word) { return is_one_of(word, wanted); });
}

class ModelProblems {
 public:
  ModelProblems(const Model& model, const Quantization& quantization, Collector& collector)
      : model_(model),
        quantization_(quantization),
        collector_(collector),
        options_(collector.options()),
        dtype_(options_.dtype.empty() ? model.dtype : options_.dtype) {
    for (const Layer& layer : model.layers) {
      if (layer.split == Split::kN) divided_.insert(parent_of(layer.name));
    }
    if (options_.tensor_parallel > 1 && divided_.empty())
      fail(Cause::kBadInput, "nothing says how --tp divides this model; record a run of it instead");
    for (const AttentionLayer& layer : model.attention) attention_[layer.name] = share_of(layer);
  }

  void add_products() {
    std::vector<Matrix> matrices = fused_matrices();
    GemmKind asked;
    gemm::set_epilogue(asked, options_.epilogue);
    const bool placed = asked.gated() && std::ranges::any_of(matrices, &Matrix::gated);

    // Equal layers of many blocks are added once.
    std::vector<std::pair<Product, const Layer*>> products;
    std::map<std::string, size_t> places;
    for (const Matrix& matrix : matrices) {
      Product product = matrix_product(matrix);
      if (placed && matrix.gated)
        product.epilogue = (matrix.layer.bias && !asked.bias ? "bias+" : "") + options_.epilogue;
      product.epilogue_placed = placed;
      const auto [place, is_new] =
          places.try_emplace(formatted("{} {} {} {} {} {} {} {} {}", product.origin.layer, product.n,
                                       product.k, product.batch, product.groups, matrix.format.key(),
                                       product.layout, product.epilogue, extent_key(matrix.layer.rows)),
                             products.size());
      if (is_new) products.emplace_back(std::move(product), &matrix.layer);
      products[place->second].first.calls += is_new ? 0 : 1;
    }
    for (auto& [product, layer] : products) {
      std::set<int64_t> added;
      for (const int64_t tokens : collector_.token_counts()) {
        const bool last_only = layer->samples && tokens > kLargestDecodeBatch && !options_.training;
        product.m = size_at(layer->rows, last_only ? 1 : tokens);
        product.origin.pass.tokens = tokens;
        product.origin.repeated = !added.insert(*product.m).second;
        collector_.add(product);
      }
    }
  }

  // Their products are listed too, for the programs that call those.
  void add_experts() {
    const std::vector<Matrix> matrices = fused_matrices();
    std::map<std::string_view, std::vector<ExpertsMatrix>> modules;
    for (const auto& [layer, format, gated] : matrices) {
      if (layer.groups > 0)
        modules[parent_of(layer.name)].push_back({&layer, format.dtype, format.scales, format.packing});
    }
    if (modules.empty() && options_.expert_parallel > 1)
      collector_.warn("--ep changes nothing without experts");
    for (const auto& [name, parts] : modules) {
      const auto shape = experts_shape(parts, model_.experts, dtype_, options_.expert_parallel);
      if (!shape || options_.training) continue;
      for (const int64_t tokens : collector_.token_counts())
        collector_.add(moe::MoeProblem(*shape).with_tokens(tokens), 1, "", {for_any_block(name), {tokens}});
    }
  }

  void add_attention() {
    for (const AttentionLayer& whole : model_.attention) {
      const AttentionLayer layer = share_of(whole);
      for (const auto& [shape, origin] : shapes_of(layer)) {
        const AttentionCall call{shape, layer.head_size, layer.value_size, dtype_.empty() ? "f16" : dtype_,
                                 "",    origin};
        if (!add_attention_call(call, collector_)) continue;
        for (const std::string& extra : layer.extras)
          collector_.warn(formatted("its attention is read without its {}", extra));
      }
    }
    if (!model_.attention_remark.empty()) collector_.warn(model_.attention_remark);
  }

  void add_decoding_steps() {
    decode::Shape step;
    if (const std::string obstacle = describe_step(step); !obstacle.empty()) {
      if (options_.decode) collector_.add_unsupported({{{"op", "decode"}}, 1, obstacle});
      return;
    }
    if (options_.decode && std::ranges::min(collector_.token_counts()) > kMaxDecodeTokens)
      collector_.warn(
          formatted("--decode adds nothing, since a step takes at most {} tokens", kMaxDecodeTokens));
    const std::string blocks = for_any_block(parent_of(model_.attention.front().name));
    for (const int64_t tokens : collector_.token_counts()) {
      step.tokens = static_cast<int>(std::min<int64_t>(tokens, INT_MAX));
      if (!decode::unsupported(step).empty()) continue;
      std::set<int64_t> added;
      for (const int64_t context : contexts()) {
        const int64_t keys = std::ranges::max(
            mapped(model_.attention, [&](const auto& layer) { return cached_keys(layer, context); }));
        step.context = static_cast<int>(std::min<int64_t>(keys, decode::kMaxContext));
        const decode::Shape timed = part_to_time(step);
        collector_.add(std::make_shared<decode::DecodeProblem>(timed), step.layers / timed.layers, "",
                       {blocks, {tokens, true, context}, !added.insert(keys).second});
      }
    }
  }

 private:
  // The most of its layers that divide all, and fit into any GPU beside their checks.
  static decode::Shape part_to_time(const decode::Shape& step) {
    constexpr double kMostBytes = 8e9;
    decode::Shape part = step;
    while (part.layers > 1 &&
           (step.layers % part.layers != 0 || decode::DecodeProblem(part).bytes() > kMostBytes))
      --part.layers;
    return part;
  }

  // Fills in its kind and its layers, or else says why the model has no such step.
  std::string describe_step(decode::Shape& step) const {
    if (!model_.decoding.obstacle.empty()) return model_.decoding.obstacle;
    if (options_.tensor_parallel > 1) return "a decoding step runs on one GPU, so it takes no --tp";
    const Layer* down = nullptr;
    for (const Layer& layer : model_.layers) {
      if (options_.dtype.empty() && !quantization_.format_of(layer).empty())
        return "a decoding step takes no quantised weights; --dtype bf16 reads the model unquantised";
      if (layer.bias && !has_word(layer.name, {"q", "k", "v", "qkv"}))
        return formatted("{} has a bias, which a decoding step takes only for q, k and v",
                         for_any_block(layer.name));
      if (leaf_of(layer.name) == "down_proj") down = &layer;
    }
    const int64_t blocks = std::ssize(model_.attention);
    if (down == nullptr || blocks < 1 || blocks > kMaxDecodeLayers)
      return formatted("a decoding step takes 1 to {} blocks of attention and an MLP", kMaxDecodeLayers);
    const std::string dtype = dtype_.empty() ? "f16" : known_dtype(dtype_).value_or(dtype_);
    const AttentionLayer& attention = model_.attention.front();
    const auto narrow = [](int64_t size) { return static_cast<int>(std::min<int64_t>(size, INT_MAX)); };
    step.kind = {.type = dtype == "f16"    ? Dtype::kF16
                         : dtype == "bf16" ? Dtype::kBf16
                                           : Dtype::kF32,
                 .hidden = narrow(down->n),
                 .intermediate = narrow(down->k),
                 .heads = narrow(attention.heads),
                 .kv_heads = narrow(attention.kv_heads),
                 .head_size = narrow(attention.head_size),
                 .gelu = int{model_.decoding.gelu},
                 .output_norms = int{model_.decoding.output_norms}};
    step.layers = narrow(blocks);
    return decode::unsupported(step);
  }

  // One layer, or several that run as one product.
  struct Matrix {
    Layer layer;
    WeightFormat format;
    bool gated = false;  // It is a gate and its up projection.
  };

  int64_t share(int64_t size, std::string_view what) const {
    if (size % options_.tensor_parallel != 0) {
      fail(Cause::kBadInput, "--tp {} does not divide {} ({}); choose one that does",
           options_.tensor_parallel, what, size);
    }
    return size / options_.tensor_parallel;
  }

  // With fewer key heads than GPUs, each GPU has a copy of one.
  AttentionLayer share_of(AttentionLayer layer) const {
    if (!divided_.contains(layer.name)) return layer;
    layer.heads = share(layer.heads, "the attention heads");
    const bool copied = options_.tensor_parallel % layer.kv_heads == 0;
    layer.kv_heads = copied ? 1 : share(layer.kv_heads, "the key and value heads");
    return layer;
  }

  Layer share_of(Layer layer) const {
    if (layer.groups > 0) return share_of_experts(layer, options_.tensor_parallel, options_.expert_parallel);
    const std::string what = "the width of " + layer.name;
    const auto attention = attention_.find(parent_of(layer.name));
    if (layer.split == Split::kK) {
      layer.k = share(layer.k, what);
    } else if (layer.split == Split::kN && !layer.quantizable) {
      layer.n = ceil_div<int64_t>(layer.n, options_.tensor_parallel);  // A vocabulary is padded.
    } else if (layer.split == Split::kN) {
      const int64_t one_head = attention == attention_.end() ? 0 : attention->second.head_size;
      layer.n =
          layer.n < one_head * options_.tensor_parallel ? std::min(one_head, layer.n) : share(layer.n, what);
    }
    return layer;
  }

  // Servers run Q, K and V as one product, and a gate with its up projection.
  std::vector<Matrix> fused_matrices() const {
    GemmKind asked;
    gemm::set_epilogue(asked, options_.epilogue);
    std::vector<Matrix> matrices;
    std::map<std::string, size_t> siblings;
    for (const Layer& whole : model_.layers) {
      Matrix matrix{share_of(whole), options_.dtype.empty() ? quantization_.format_of(whole) : WeightFormat(),
                    contains(whole.name, "gate_up")};
      const Layer& layer = matrix.layer;
      const bool of_mlp = has_word(layer.name, {"gate", "up", "w1", "w3", "wi"});
      const bool of_attention =
          has_word(layer.name, {"q", "k", "v", "kv", "query", "key", "value", "wq", "wk", "wv"});
      size_t place = matrices.size() - layer.joined;
      if (!layer.joined && layer.input >= 0 &&
          (options_.separate_layers ? of_mlp && asked.gated() : of_mlp || of_attention)) {
        const std::string key =
            formatted("{} {} {} {} {} {} {}", parent_of(layer.name), layer.input, of_mlp ? layer.n : 0,
                      static_cast<int>(layer.split), layer.transposed, layer.batch, matrix.format.key());
        place = siblings.try_emplace(key, place).first->second;
      }
      if (place == matrices.size() || (!layer.joined && matrices[place].layer.name == layer.name)) {
        matrices.push_back(std::move(matrix));
        continue;
      }
      Matrix& first = matrices[place];
      first.layer.n += layer.n;
      first.layer.bias |= layer.bias;
      first.gated = of_mlp;
      if (!layer.joined) first.layer.name += formatted("+{}", leaf_of(layer.name));
    }
    return matrices;
  }

  Product matrix_product(const Matrix& matrix) const {
    const Layer& layer = matrix.layer;
    if (std::max(layer.n, layer.k) > gemm::kMaxExtent)
      fail(Cause::kBadInput, "a layer of {} by {} is too large; check the config", layer.n, layer.k);
    Product product{.n = layer.n,
                    .k = layer.k,
                    .batch = layer.batch,
                    .dtype = dtype_,
                    .layout = layer.transposed   ? "nn"
                              : some_transposed_ ? "tn"
                                                 : "",
                    .epilogue = epilogue_of(false, layer.bias),
                    .groups = layer.groups,
                    .origin = {for_any_block(layer.name)}};
    product.weights = matrix.format.packing;
    if (!product.weights.empty()) product.layout = "tn";  // However the checkpoint has it.
    if (!matrix.format.dtype.empty()) {
      product.out_dtype = known_dtype(dtype_).value_or("f16");
      product.dtype = matrix.format.dtype;
      if (is_fp8_name(product.dtype)) {
        product.scales = matrix.format.scales;
      } else {
        product.obstacle = formatted("{} weights are not supported; --dtype bf16 reads the model unquantised",
                                     product.dtype);
      }
    }
    return product;
  }

  const std::vector<int64_t>& contexts() const {
    return options_.contexts.empty() ? kDefaultContexts : options_.contexts;
  }

  using PlacedShape = std::pair<attention::Shape, Origin>;

  std::vector<PlacedShape> shapes_of(const AttentionLayer& layer) const {
    std::vector<PlacedShape> shapes;
    const auto add = [&](Pass pass, int64_t batch, int64_t queries, int64_t keys, AttentionMask mask) {
      const attention::Shape shape{batch, layer.heads, layer.kv_heads, queries, keys, {}, mask};
      const bool repeated = std::ranges::count(shapes, shape, &PlacedShape::first) > 0;
      shapes.emplace_back(shape, Origin{for_any_block(layer.name), pass, repeated});
    };
    for (const int64_t tokens : collector_.token_counts()) {
      if (!layer.decodes || tokens > kLargestDecodeBatch) {
        add({tokens}, size_at(layer.batch, tokens), size_at(layer.queries, tokens),
            size_at(layer.keys, tokens), attention::make_mask(layer.causal, layer.window));
        continue;
      }
      for (const int64_t context : contexts())
        add({.tokens = tokens, .context = context}, tokens, 1, cached_keys(layer, context), {});
    }
    return shapes;
  }

  const Model& model_;
  const Quantization& quantization_;
  Collector& collector_;
  const Options& options_;
  std::string dtype_;
  bool some_transposed_ =
      std::ranges::any_of(model_.layers, &Layer::transposed);  // Then --layout is for none.
  std::set<std::string_view> divided_;                         // The modules whose layers are split along N.
  std::map<std::string_view, AttentionLayer> attention_;       // One GPU's share, by name.
};

}  // namespace

void add_model(const Model& model, const Quantization& quantization, Collector& collector) {
  collector.note_model();
  ModelProblems problems(model, quantization, collector);
  for (const std::string& remark : model.remarks) collector.warn(remark);
  if (collector.options().dtype.empty()) {
    if (model.dtype.empty())
      collector.warn("the config names no dtype, so f16 is assumed; --dtype sets another");
    if (known_dtype(model.dtype) == "f32")
      collector.warn("the weights are f32; --dtype bf16 reads them as 16-bit");
  }
  problems.add_products();
  problems.add_experts();
  if (collector.options().attention) problems.add_attention();
  if (collector.options().decode || collector.options().decode_if_any) problems.add_decoding_steps();
}

}  // namespace tilehound::sources
