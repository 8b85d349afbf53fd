#include "sources/attention.hpp"

#include <algorithm>

#include "ops/attention/problem.hpp"
#include "sources/text.hpp"

namespace tilehound::sources {
namespace {

// A server captures batches of up to so many single tokens. More are one prompt.
constexpr int64_t kLargestDecodeBatch = 512;
const std::vector<int64_t> kDefaultContexts = {4096};

// A window of 0 is none.
std::vector<attention::Shape> shapes_of_layer(attention::Shape layer, bool decoder, int64_t window,
                                              Collector& collector) {
  const std::vector<int64_t>& contexts = collector.options().contexts;
  std::vector<attention::Shape> shapes;
  for (const int64_t tokens : collector.token_counts()) {
    if (!decoder || tokens > kLargestDecodeBatch) {
      attention::Shape& prompt = shapes.emplace_back(layer);
      prompt.queries = prompt.keys = tokens;
      prompt.mask = attention::make_mask(decoder, window);
      continue;
    }
    for (const int64_t context : contexts.empty() ? kDefaultContexts : contexts) {
      attention::Shape& step = shapes.emplace_back(layer);
      step.batch = tokens;
      step.queries = 1;
      step.keys = window > 0 ? std::min(context, window) : context;  // The cache keeps no more.
    }
  }
  return shapes;
}

}  // namespace

void read_model_attention(const ModelConfig& model, Collector& collector) {
  if (model.attention_layers == 0) return;
  const Options& options = collector.options();
  const std::string dtype = options.dtype.empty() ? known_dtype(model.dtype).value_or("f16") : options.dtype;
  const int64_t heads = model.heads / options.tensor_parallel;
  const int64_t kv_heads = std::max<int64_t>(model.kv_heads / options.tensor_parallel, 1);
  const attention::Shape layer{
      .heads = heads,
      .kv_heads = kv_heads,
      .queries = 1,
      .keys = 1,
      .kind = {dtype == "bf16" ? Dtype::kBf16 : Dtype::kF16, static_cast<int>(model.head_dim)}};

  std::string obstacle = attention::unsupported(layer);
  if (!is_one_of(dtype, {"f16", "bf16"})) obstacle = formatted("{} attention is not supported", dtype);
  if (model.latent.kv_rank > 0) obstacle = "low-rank attention is not supported";
  if (!obstacle.empty()) {
    return collector.add_unsupported({{{"op", "attention"},
                                       {"heads", heads},
                                       {"kv_heads", kv_heads},
                                       {"d", model.head_dim},
                                       {"dtype", dtype}},
                                      model.attention_layers,
                                      obstacle});
  }

  for (const std::string& remark : model.attention_remarks) collector.warn(remark);
  const std::pair<int64_t, int64_t> groups[] = {{model.attention_layers - model.window_layers, 0},
                                                {model.window_layers, model.window}};
  for (const auto& [layers, window] : groups) {
    if (layers == 0) continue;
    for (const attention::Shape& shape :
         shapes_of_layer(layer, !model.architecture.encoder, window, collector)) {
      collector.add(attention::make_problem(shape), layers);
    }
  }
}

}  // namespace tilehound::sources
