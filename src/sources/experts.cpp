#include "sources/experts.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "ops/gemm/packing.hpp"
#include "ops/types.hpp"
#include "sources/model.hpp"
#include "sources/product.hpp"
#include "sources/text.hpp"

namespace tilehound::sources {
namespace {

std::optional<MoeActivation> activation_of(const std::string& name, bool gated) {
  if (!gated) return name == "relu2" ? std::optional(MoeActivation::kRelu2) : std::nullopt;
  if (is_one_of(name, {"", "silu", "swish"})) return MoeActivation::kSwiglu;
  if (is_one_of(name, {"gelu_pytorch_tanh", "gelu_python_tanh", "gelu_new"}))
    return MoeActivation::kGegluTanh;
  return name == "gelu" ? std::optional(MoeActivation::kGeglu) : std::nullopt;
}

std::optional<MoeWeights> weights_of(const ExpertsMatrix& matrix) {
  if (matrix.format.empty()) return MoeWeights::kPlain;
  return known_dtype(matrix.format) == "e4m3" && is_one_of(matrix.scales, {"block", "dynamic"})
             ? std::optional(MoeWeights::kFp8)
             : std::nullopt;
}

int narrow(int64_t size) { return static_cast<int>(std::min<int64_t>(size, kMaxMoePairs)); }

// As python/tilehound/_moe_routers.py finds the routers that transformers builds for these types.
std::optional<route::Shape> routing_of(const Json& language) {
  const std::string type = first_text(language, {"model_type"});
  const auto begins = [&](std::initializer_list<std::string_view> names) {
    return std::ranges::any_of(names, [&](std::string_view name) { return type.starts_with(name); });
  };
  const auto count = [&](const char* key) {
    return narrow(plain_number(scalar_text(member(language, key))).value_or(1));
  };
  if (begins({"mixtral", "qwen", "olmoe", "gpt_oss"})) return route::Shape{.kind = {.type = Dtype::kF16}};
  if (begins({"granitemoe"})) return route::Shape{};
  if (!begins({"deepseek_v3", "kimi_k2", "glm4", "glm_moe", "nemotron_h"})) return std::nullopt;
  return route::Shape{.kind = {.sigmoid = 1, .groups = count("n_group")}, .top_groups = count("topk_group")};
}

}  // namespace

ExpertsForm experts_form_of(const Json& config) {
  const Json& language = language_section(config);
  return {first_text(language, {"mlp_hidden_act", "hidden_activation", "hidden_act"}),
          first_text(language, {"model_type"}) == "gpt_oss", routing_of(language)};
}

Layer share_of_experts(Layer layer, int tensor_parallel, int ranks) {
  if (layer.groups % ranks != 0)
    fail(Cause::kBadInput, "--ep {} does not divide the experts ({}); choose one that does", ranks,
         layer.groups);
  layer.groups /= ranks;
  layer.rows.growth /= ranks;
  int64_t& width = layer.split == Split::kK ? layer.k : layer.n;
  const int parts = layer.split == Split::kNone ? 1 : tensor_parallel / std::gcd(tensor_parallel, ranks);
  if (width % parts != 0) {
    fail(Cause::kBadInput, "--tp {} does not divide the width of {} ({}); choose one that does",
         tensor_parallel, layer.name, width);
  }
  width /= parts;
  return layer;
}

std::optional<moe::Shape> experts_shape(const std::vector<ExpertsMatrix>& matrices, const ExpertsForm& form,
                                        const std::string& dtype, int ranks) {
  const auto down = std::ranges::find_if(matrices, [](const ExpertsMatrix& matrix) {
    return contains(leaf_of(matrix.layer->name), "down") || leaf_of(matrix.layer->name) == "w2";
  });
  if (down == matrices.end()) return std::nullopt;
  const Layer& last = *down->layer;
  int64_t ups = 0;
  for (const ExpertsMatrix& matrix : matrices) {
    if (matrix.format != down->format || matrix.packing != down->packing ||
        (&matrix != &*down && matrix.layer->k != last.n))
      return std::nullopt;
    if (&matrix != &*down) ups += matrix.layer->n;
  }
  const std::optional<MoeActivation> activation = activation_of(form.activation, ups == 2 * last.k);
  const std::optional<MoeWeights> weights = weights_of(*down);
  const std::string type = dtype.empty() ? "f16" : known_dtype(dtype).value_or("");
  if (!activation || !weights || (ups != last.k && ups != 2 * last.k) || !is_one_of(type, {"f16", "bf16"}))
    return std::nullopt;
  const Dtype in = type == "f16" ? Dtype::kF16 : Dtype::kBf16;
  const bool is_dense = *weights == MoeWeights::kPlain && down->packing.empty();
  const moe::Shape shape{
      .kind = {.type = in,
               .weights = *weights,
               .activation = *activation,
               .interleaved = int{form.is_gpt_oss},
               .transposed = int{is_dense && (last.transposed || form.is_gpt_oss)},
               .format = gemm::parse_format(down->packing.empty() ? "dense" : down->packing, in)},
      .experts = narrow(last.groups),
      .top = narrow(std::llround(last.rows.growth * ranks)),
      .hidden = narrow(last.n),
      .intermediate = narrow(last.k),
      .ranks = ranks};
  return moe::unsupported(shape).empty() ? std::optional(shape) : std::nullopt;
}

std::optional<route::Shape> routing_shape(const Layer& layer, const ExpertsForm& form,
                                          const std::string& dtype) {
  const std::string type = dtype.empty() ? "f16" : known_dtype(dtype).value_or("");
  if (!form.routing || !is_one_of(type, {"f16", "bf16"})) return std::nullopt;
  route::Shape shape = *form.routing;
  if (shape.kind.type != Dtype::kF32) shape.kind.type = parse_dtype(type);
  shape.kind.experts = narrow(layer.groups);
  shape.top = narrow(std::llround(layer.rows.growth));
  try {
    parse_problem(route::RouteProblem(shape).text());  // It holds each size to the kernel's limits.
  } catch (const Error&) {
    return std::nullopt;
  }
  return shape;
}

}  // namespace tilehound::sources
