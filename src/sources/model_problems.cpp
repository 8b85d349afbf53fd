#include "sources/model_problems.hpp"

#include <algorithm>
#include <climits>
#include <cmath>
#include <map>
#include <set>
#include <tuple>

#include "ops/decode/problem.hpp"
#include "ops/gemm/packing.hpp"
#include "ops/gemm/shape.hpp"
#include "sources/attention.hpp"
#include "sources/matrices.hpp"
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

// Whether they say how some program other than tilehound.optimize calls a model.
bool describes_a_program(const Options& options) {
  return options.tensor_parallel > 1 || options.expert_parallel > 1 || options.separate_layers ||
         options.groups > 0 ||
         !(options.out_dtype + options.layout + options.epilogue + options.scales + options.accumulate)
              .empty();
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
    for (const Layer& layer : model.layers) {
      layers_.push_back({share_of(layer),
                         options_.dtype.empty() ? quantization.format_of(layer) : WeightFormat(),
                         contains(layer.name, "gate_up")});
    }
  }

  // The experts' products are listed beside their layers, for the programs that call those.
  void add_server_calls() {
    const std::vector<Matrix> matrices = server_matrices(layers_, options_);
    add_products(matrices, std::ranges::any_of(matrices, [](auto& one) { return !one.epilogue.empty(); }),
                 {});
    add_experts(matrices, {.stands_in = true});
  }

  // Beside a server's, they are passes of their own.
  void add_optimized_calls() {
    const auto is_left = [&](const Matrix& one) { return !quantization_.under_optimize(one.format); };
    if (const auto left = std::ranges::find_if(layers_, is_left); options_.caller && left != layers_.end()) {
      collector_.warn(formatted("optimize leaves layers such as {} to their library, so they are not listed",
                                for_any_block(left->layer.name)));
    }
    std::vector<Matrix> matrices = optimized_matrices(layers_, model_, quantization_, dtype_);
    const Pass pass{.optimized = !options_.caller};
    const std::set<std::string> whole = add_experts(matrices, pass);
    std::erase_if(matrices, [&](const Matrix& matrix) {
      return matrix.layer.groups > 0 && whole.contains(std::string(parent_of(matrix.layer.name)));
    });
    add_products(matrices, true, pass);
    if (!options_.training) add_routing(pass);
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
  // False if that layer already has that problem, in another pass. Its calls count once.
  bool is_new(const std::string& key, int64_t rows) { return added_.emplace(key, rows).second; }

  // If `placed`, no other matrix gets --epilogue than those that have it.
  void add_products(const std::vector<Matrix>& matrices, bool placed, Pass pass) {
    // Equal layers of many blocks are added once.
    std::vector<std::tuple<Product, const Matrix*, std::string>> products;
    std::map<std::string, size_t> places;
    for (const Matrix& matrix : matrices) {
      Product product = matrix_product(matrix);
      product.epilogue_placed = placed;
      const std::string key = formatted("{} {} {} {} {} {} {} {} {}", product.origin.layer, product.n,
                                        product.k, product.batch, product.groups, matrix.format.key(),
                                        product.layout, product.epilogue, extent_key(matrix.layer.rows));
      const auto [place, is_first] = places.try_emplace(key, products.size());
      if (is_first) products.emplace_back(std::move(product), &matrix, key);
      std::get<Product>(products[place->second]).calls += is_first ? 0 : 1;
    }
    for (auto& [product, matrix, key] : products) {
      for (const int64_t tokens : collector_.token_counts()) {
        const bool last_only = matrix->layer.samples && tokens > kLargestDecodeBatch && !options_.training;
        product.m = size_at(matrix->layer.rows, last_only ? 1 : tokens);
        if (is_fp8_name(product.dtype)) product.scales = scales_for(*matrix, *product.m);
        pass.tokens = tokens;
        product.origin.pass = pass;
        product.origin.repeated = !is_new(key, *product.m);
        collector_.add(product);
      }
    }
  }

  // Gives the modules that are whole layers.
  std::set<std::string> add_experts(const std::vector<Matrix>& matrices, Pass pass) {
    std::map<std::string, std::vector<ExpertsMatrix>> modules;
    for (const auto& [layer, format, gated, epilogue] : matrices) {
      if (layer.groups > 0)
        modules[std::string(parent_of(layer.name))].push_back(
            {&layer, format.dtype, format.scales, format.packing});
    }
    if (modules.empty() && options_.expert_parallel > 1)
      collector_.warn("--ep changes nothing without experts");
    std::set<std::string> whole;
    for (const auto& [name, parts] : modules) {
      const auto shape = experts_shape(parts, model_.experts, dtype_, options_.expert_parallel);
      if (!shape || options_.training) continue;
      if (add_for_module(moe::MoeProblem(*shape), name, pass)) whole.insert(name);
    }
    return whole;
  }

  void add_routing(Pass pass) {
    std::set<std::string> modules;
    for (const Layer& layer : model_.layers) {
      const std::string name(parent_of(parent_of(layer.name)));
      if (layer.groups == 0 || !modules.insert(name).second) continue;
      if (const auto shape = routing_shape(layer, model_.experts, dtype_))
        add_for_module(route::RouteProblem(*shape), name, pass);
    }
  }

  // At each token count. False if the command has no kernels for it.
  bool add_for_module(const Problem& problem, const std::string& name, Pass pass) {
    if (!options_.has_kernels(problem)) return false;
    for (const int64_t tokens : collector_.token_counts()) {
      pass.tokens = tokens;
      collector_.add(problem.with_tokens(tokens), 1, "",
                     {for_any_block(name), pass, !is_new(name + problem.text(), tokens)});
    }
    return true;
  }

  // The most of its layers that divide all, and fit into any GPU beside their checks.
  static decode::Shape part_to_time(const decode::Shape& step) {
    constexpr double kMostBytes = 8e9;
    decode::Shape part = step;
    part.kind.top = step.kind.experts;  // All of them take memory.
    while (part.layers > 1 &&
           (step.layers % part.layers != 0 || decode::DecodeProblem(part).bytes() > kMostBytes))
      --part.layers;
    part.kind = step.kind;
    return part;
  }

  // Fills in its kind and its layers, or else says why the model has no such step.
  std::string describe_step(decode::Shape& step) const {
    if (!model_.decoding.obstacle.empty()) return model_.decoding.obstacle;
    if (options_.tensor_parallel > 1 || options_.expert_parallel > 1)
      return "a decoding step runs on one GPU, so it takes no --tp or --ep";
    const Layer* down = nullptr;
    std::set<std::string> packings;
    std::string of_head;
    for (const auto& [layer, stored, gated, epilogue] : layers_) {
      const WeightFormat format = quantization_.under_optimize(stored).value_or(WeightFormat{"other"});
      const bool is_fp8 = format.dtype == "e4m3" && !layer.samples;  // `optimize` leaves only blocks so.
      if ((!format.dtype.empty() && !is_fp8) || format.reorders || format.prescales) {
        return "a decoding step takes quantised weights only if they are packed or block-scaled FP8, and "
               "need no work on their inputs; --dtype bf16 reads the model unquantised";
      }
      if (layer.samples) of_head = format.packing;
      if (!layer.samples || !of_head.empty()) packings.insert(is_fp8 ? format.dtype : format.packing);
      if (layer.bias && !has_word(layer.name, {"q", "k", "v", "qkv"}))
        return formatted("{} has a bias, which a decoding step takes only for q, k and v",
                         for_any_block(layer.name));
      if (leaf_of(layer.name) != "down_proj") continue;
      if (down != nullptr && down->groups != layer.groups)
        return "a decoding step takes experts in all blocks or none";
      down = &layer;
    }
    const int64_t blocks = std::ssize(model_.attention);
    if (down == nullptr || blocks < 1 || blocks > kMaxDecodeLayers)
      return formatted("a decoding step takes 1 to {} blocks of attention and an MLP", kMaxDecodeLayers);
    if (packings.size() > 1) return "a decoding step takes weights that are all of one format";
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
                 .output_norms = int{model_.decoding.output_norms},
                 .packed_head = int{!of_head.empty()},
                 .experts = narrow(down->groups),
                 .top = down->groups > 0 ? narrow(size_at(down->rows, 1)) : 0};
    if (packings.contains("e4m3")) {
      step.kind.scaling = Scaling::kBlock;
    } else if (!packings.contains("")) {
      step.kind.format = gemm::parse_format(*packings.begin(), step.kind.type);
    }
    step.layers = narrow(blocks);
    return decode::unsupported(step);
  }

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
    if (!matrix.epilogue.empty()) product.epilogue = matrix.epilogue;
    product.weights = matrix.format.packing;
    if (!product.weights.empty()) product.layout = "tn";  // However the checkpoint has it.
    if (!matrix.format.dtype.empty()) {
      product.out_dtype = known_dtype(dtype_).value_or("f16");
      product.dtype = matrix.format.dtype;
      if (!is_fp8_name(product.dtype)) {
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
      if (!layer.decodes || options_.training || tokens > kLargestDecodeBatch) {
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
  std::vector<Matrix> layers_;                                 // The same, each by itself.
  std::set<std::pair<std::string, int64_t>> added_;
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
  const Options& options = collector.options();
  const bool is_server = options.caller != Caller::kOptimize;
  const bool may_be_optimized = options.decode_if_any && options.caller != Caller::kServer;
  if (is_server) problems.add_server_calls();
  if (!is_server || (may_be_optimized && !describes_a_program(options))) problems.add_optimized_calls();
  if (options.attention) problems.add_attention();
  if (options.decode || may_be_optimized) problems.add_decoding_steps();
}

}  // namespace tilehound::sources
