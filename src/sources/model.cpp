// The linear layers that one GPU runs for a forward pass of a transformer.
#include <algorithm>
#include <numeric>

#include "ops/gemm/shape.hpp"
#include "sources/attention.hpp"
#include "sources/model_config.hpp"
#include "sources/text.hpp"

namespace tilehound::sources {
namespace {

// What the layers of one block have in common.
struct Block {
  int64_t calls = 1;
  bool quantized = false;
  bool routed = false;  // An expert, which sees only the tokens that are routed to it.
  SparedLayers spared;
};

enum class Place { kFirst, kLast };

// Tensor parallelism splits a block's first layer along N and its last along K.
class LayerList {
 public:
  LayerList(const ModelConfig& model, const Options& options)
      : model_(model),
        options_(options),
        dtype_(options.dtype.empty() ? model.dtype : options.dtype),
        quantized_(options.dtype.empty() && !model.quantization.empty()) {
    const Block attention{
        .calls = model.attention_layers, .quantized = quantized_, .spared = model.spared_attention};
    if (attention.calls > 0)
      model.latent.kv_rank > 0 ? add_latent_attention(attention) : add_attention(attention);
    if (model.dense_layers > 0)
      add_mlp({.calls = model.dense_layers, .quantized = quantized_, .spared = model.spared_mlp},
              model.inner);
    if (model.experts.layers > 0) add_experts();
    if (model.vocabulary > 0) {
      add({}, ceil_div<int64_t>(model.vocabulary, options.tensor_parallel), model.hidden, false);
      products_.back().layout = model.architecture.weights_transposed ? "tn" : "";
    }
    for (Product& product : products_) product.epilogue_placed = gated_;
  }

  const std::vector<Product>& products() const { return products_; }

 private:
  int64_t share(int64_t size, std::string_view what) const {
    if (size % options_.tensor_parallel != 0) {
      fail(Cause::kBadInput, "--tp {} does not divide {} ({}); choose one that does",
           options_.tensor_parallel, what, size);
    }
    return size / options_.tensor_parallel;
  }

  void add(const Block& block, int64_t n, int64_t k, bool bias, Place place = Place::kFirst) {
    if (std::max(n, k) > gemm::kMaxExtent)
      fail(Cause::kBadInput, "a layer of {} by {} is too large; check the config", n, k);
    Product product{
        .n = n, .k = k, .dtype = dtype_, .epilogue = epilogue_of(false, bias), .calls = block.calls};
    if (model_.architecture.weights_transposed) product.layout = "nn";
    if (block.quantized) {
      const int64_t spared =
          std::min(place == Place::kLast ? block.spared.last : block.spared.first, block.calls);
      if (spared > 0) products_.emplace_back(product).calls = spared;
      if (spared == block.calls) return;
      product.calls -= spared;
      product.out_dtype = known_dtype(dtype_).value_or("f16");
      product.dtype = model_.quantization;
      if (is_fp8_name(product.dtype)) {
        product.scales = model_.scales;
      } else {
        product.obstacle = formatted("{} weights are not supported; --dtype bf16 reads the model unquantised",
                                     model_.quantization);
      }
    }
    if (block.routed) {
      product.groups = model_.experts.count;
      product.rows_per_token = std::max<int64_t>(model_.experts.per_token, 1);
      if (model_.experts.per_token == 0)
        product.obstacle = "the config has no num_experts_per_tok, so the experts' rows are unknown; add it";
    }
    products_.push_back(std::move(product));
  }

  // Layers with the same input, which servers run as one.
  void add_fused(const Block& block, const std::vector<int64_t>& widths, bool bias) {
    // GPT-2's own weights are already one matrix.
    if (options_.separate_layers && !model_.architecture.weights_transposed) {
      for (const int64_t width : widths) add(block, width, model_.hidden, bias);
    } else {
      add(block, std::reduce(widths.begin(), widths.end()), model_.hidden, bias);
    }
  }

  void add_attention(const Block& block) {
    const int64_t queries = share(model_.heads, "the attention heads") * model_.head_dim;
    // With fewer key heads than GPUs, each GPU has a copy of one.
    const bool copied = options_.tensor_parallel % model_.kv_heads == 0;
    const int64_t keys = (copied ? 1 : share(model_.kv_heads, "the key and value heads")) * model_.head_dim;
    add_fused(block, {queries, keys, keys}, model_.architecture.qkv_bias);
    add(block, model_.hidden, queries, model_.architecture.output_bias, Place::kLast);
  }

  // Every GPU computes the whole of the projections down to the low ranks.
  void add_latent_attention(const Block& block) {
    const LatentAttention& latent = model_.latent;
    const int64_t heads = share(model_.heads, "the attention heads");
    const int64_t queries = heads * (latent.plain_dim + latent.rotary_dim);
    const int64_t compressed = latent.kv_rank + latent.rotary_dim;
    if (latent.q_rank > 0) {
      add_fused(block, {latent.q_rank, compressed}, model_.architecture.qkv_bias);
      add(block, queries, latent.q_rank, false);
    } else {
      add(block, queries, model_.hidden, false);
      add(block, compressed, model_.hidden, model_.architecture.qkv_bias);
    }
    add(block, heads * (latent.plain_dim + latent.value_dim), latent.kv_rank, false);
    add(block, model_.hidden, heads * latent.value_dim, model_.architecture.output_bias, Place::kLast);
  }

  void add_mlp(const Block& block, int64_t whole_inner) {
    const int64_t inner = share(whole_inner, "the width of the MLP");
    const bool bias = model_.architecture.mlp_bias;
    GemmKind asked;
    gemm::set_epilogue(asked, options_.epilogue);
    if (model_.architecture.gated && asked.gated()) {
      const size_t first = products_.size();
      add(block, 2 * inner, model_.hidden, bias);
      for (size_t i = first; i < products_.size(); ++i)
        products_[i].epilogue = (bias && !asked.bias ? "bias+" : "") + options_.epilogue;
      gated_ = true;
    } else {
      add_fused(block, std::vector<int64_t>(model_.architecture.gated ? 2 : 1, inner), bias);
    }
    add(block, model_.hidden, inner, bias, Place::kLast);
  }

  void add_experts() {
    const Experts& experts = model_.experts;
    add({.calls = experts.layers}, experts.count, model_.hidden,
        model_.architecture.mlp_bias);  // The router.
    add_mlp({.calls = experts.layers, .quantized = quantized_, .routed = true}, experts.inner);
    if (experts.shared_inner > 0)
      add_mlp({.calls = experts.layers, .quantized = quantized_}, experts.shared_inner);
  }

  const ModelConfig& model_;
  const Options& options_;
  std::string dtype_;
  bool quantized_;
  bool gated_ = false;  // Some layer has taken a gated --epilogue.
  std::vector<Product> products_;
};

}  // namespace

void read_model(const Json& config, Collector& collector) {
  const ModelConfig model = describe_model(config);
  const LayerList layers(model, collector.options());
  collector.note_model();
  for (const std::string& remark : model.remarks) collector.warn(remark);
  if (collector.options().dtype.empty()) {
    if (model.dtype.empty())
      collector.warn("the config names no dtype, so f16 is assumed; --dtype sets another");
    if (known_dtype(model.dtype) == "f32")
      collector.warn("the weights are f32; --dtype bf16 reads them as 16-bit");
  }
  for (const Product& product : layers.products()) collector.add(product);
  if (collector.options().attention) read_model_attention(model, collector);
}

}  // namespace tilehound::sources
