#include "ops/decode/problem.hpp"

#include <cmath>

#include "base/hash.hpp"
#include "ops/decode/operation.hpp"
#include "ops/decode/streaming_model.hpp"
#include "ops/decode/trial.hpp"
#include "ops/gemm/packing.hpp"
#include "ops/gemm/shape.hpp"
#include "ops/types.hpp"

namespace tilehound::decode {
namespace {

constexpr int kMostMlpWidth = 1 << 18;

// Those that one token is multiplied by.
double layer_weights(const DecodeKind& kind) {
  return kind.hidden * (2.0 * kind.query_width() + 2.0 * kind.key_width() + kind.experts +
                        3.0 * std::max(kind.top, 1) * kind.intermediate);
}

std::string unsupported_experts(const Shape& shape) {
  const DecodeKind& kind = shape.kind;
  if (kind.experts > kMaxDecodeExperts)
    return formatted("experts is {}; a step takes at most {}", kind.experts, kMaxDecodeExperts);
  if (kind.top < 1 || kind.top > std::min(kind.experts, kMaxDecodeTop))
    return formatted("top is {}; expected 1 to {}, and at most experts, which is {}", kind.top, kMaxDecodeTop,
                     kind.experts);
  if (shape.tokens > kFewTokens)
    return formatted("tokens is {}; a step with experts takes at most {}", shape.tokens, kFewTokens);
  if (kind.is_quantised()) return "a step with experts takes no packed or FP8 weights";
  const int most = std::min(kind.experts, tile_tokens_for(shape.tokens) * kind.top);
  return most * kind.intermediate <= kMostMlpWidth
             ? ""
             : formatted("{} experts may be chosen; together they must be at most {} wide", most,
                         kMostMlpWidth);
}

// Of those that the tokens choose at random, beyond the first token's.
double further_experts(const Shape& shape) {
  const DecodeKind& kind = shape.kind;
  if (!kind.is_routed()) return 0;
  return kind.experts * (1 - std::pow(1 - 1.0 * kind.top / kind.experts, shape.tokens)) - kind.top;
}

}  // namespace

std::string unsupported(const Shape& shape) {
  const DecodeKind& kind = shape.kind;
  if (kind.type != Dtype::kF16 && kind.type != Dtype::kBf16) return "a decoding step takes only f16 or bf16";
  const std::tuple<const char*, int, int> sizes[] = {
      {"the hidden size", kind.hidden, 8192},
      {"the intermediate size", kind.intermediate, kMostMlpWidth},
      {"the head size", kind.head_size, 256}};
  for (const auto& [name, size, most] : sizes) {
    if (size < 32 || size % 32 != 0 || size > most)
      return formatted("{} is {}; expected a multiple of 32, up to {}", name, size, most);
  }
  if (kind.kv_heads < 1 || kind.heads < 1 || kind.heads > 512 || kind.heads % kind.kv_heads != 0) {
    return formatted("heads is {}; expected a multiple of kv_heads, which is {}, up to 512", kind.heads,
                     kind.kv_heads);
  }
  if (shape.tokens > kMaxDecodeTokens)
    return formatted("tokens is {}; a step takes at most {}", shape.tokens, kMaxDecodeTokens);
  if (packed::is_sparse(kind.format)) return "a decoding step takes no 2:4 weights";
  if (kind.is_quantised() && shape.tokens > kFewTokens)
    return formatted("tokens is {}; a step on packed or FP8 weights takes at most {}", shape.tokens,
                     kFewTokens);
  if (kind.is_fp8() && (kind.is_packed() || kind.scaling == Scaling::kDynamic))
    return "a step's scales are tensor, row or block, and only for weights that are not packed";
  if (kind.scaling == Scaling::kBlock &&
      (kind.hidden | kind.query_width() | kind.key_width() | kind.intermediate) % kScaleBlock != 0)
    return formatted("with block scales, both sides of each matrix must be multiples of {}", kScaleBlock);
  if (!kind.is_packed() && kind.packed_head != 0) return "only a step on packed weights has a packed head";
  if ((shape.tokens > kFewTokens || kind.is_quantised()) &&
      (kind.hidden | kind.query_width() | kind.intermediate) % kWeightBoxK != 0) {
    return formatted(
        "tokens is {}; above {}, or on packed or FP8 weights, the hidden size, the intermediate size and the "
        "queries' width must be multiples of {}",
        shape.tokens, kFewTokens, kWeightBoxK);
  }
  return kind.is_routed() || kind.top != 0 ? unsupported_experts(shape) : "";
}

const Operation& DecodeProblem::operation() const { return kOperation; }

std::vector<Problem::Value> DecodeProblem::fields() const {
  const DecodeKind& kind = shape_.kind;
  std::vector<Value> values{{"op", "decode"},
                            {"tokens", shape_.tokens},
                            {"hidden", kind.hidden},
                            {"intermediate", kind.intermediate},
                            {"heads", kind.heads},
                            {"kv_heads", kind.kv_heads},
                            {"d", kind.head_size},
                            {"context", shape_.context},
                            {"layers", shape_.layers},
                            {"dtype", std::string(to_string(kind.type))},
                            {"activation", kind.gelu != 0 ? "gelu_tanh" : "silu"},
                            {"output_norms", kind.output_norms},
                            {"paged", kind.paged},
                            {"weights", std::string(gemm::to_string(kind.format))},
                            {"packed_head", kind.packed_head}};
  if (kind.is_routed()) values.insert(values.end(), {{"experts", kind.experts}, {"top", kind.top}});
  if (kind.is_fp8()) values.push_back({"scales", std::string(gemm::to_string(kind.scaling))});
  return values;
}

std::string DecodeProblem::label() const {
  const DecodeKind& kind = shape_.kind;
  return formatted("decode t{} {}x{} h{}/{} d{} kv{} l{} {}{}{}{}{}{}{}", shape_.tokens, kind.hidden,
                   kind.intermediate, kind.heads, kind.kv_heads, kind.head_size, shape_.context,
                   shape_.layers, to_string(kind.type), kind.gelu != 0 ? " gelu_tanh" : "",
                   kind.output_norms != 0 ? " output_norms" : "", kind.paged != 0 ? " paged" : "",
                   kind.is_packed() ? formatted(" weights={}", gemm::to_string(kind.format))
                   : kind.is_fp8()  ? formatted(" scales={}", gemm::to_string(kind.scaling))
                                    : "",
                   kind.packed_head != 0 ? " packed_head" : "",
                   kind.is_routed() ? formatted(" e{}/{}", kind.top, kind.experts) : "");
}

Signature DecodeProblem::signature() const {
  const auto& [type, hidden, intermediate, heads, kv_heads, head_size, gelu, output_norms, paged, format,
               packed_head, experts, top, scaling] = shape_.kind;
  // A kernel for more tokens is slower with few.
  return {hash_of(kDecodeLaunchVersion, type, hidden, intermediate, heads, kv_heads, head_size, gelu,
                  output_norms, paged, format, packed_head, experts, top, scaling,
                  tile_tokens_for(shape_.tokens)),
          shape_.tokens,
          {shape_.tokens, shape_.context}};
}

double DecodeProblem::flops() const {
  const double attended = 2.0 * shape_.context * shape_.kind.query_width();
  return 2.0 * shape_.layers * shape_.tokens * (layer_weights(shape_.kind) + attended);
}

// The least: all tokens may choose the same experts.
double DecodeProblem::bytes() const {
  const double cached = 2.0 * shape_.tokens * shape_.context * shape_.kind.key_width();
  const packed::Layout layout(shape_.kind.format);
  const double weight = shape_.kind.is_packed() ? 1.0 * layout.bytes / packed::kStripRows / layout.depth
                        : shape_.kind.is_fp8()  ? 1
                                                : 2;
  return shape_.layers * (weight * layer_weights(shape_.kind) + 2 * cached);
}

ProblemPtr DecodeProblem::with_tokens(int64_t tokens) const {
  Shape other = shape_;
  other.tokens = static_cast<int>(tokens);
  return std::make_shared<DecodeProblem>(other);
}

std::vector<Candidate> DecodeProblem::propose(const Target& target, size_t count) const {
  if (target.objective.constraints.any()) return {};
  const double further_bytes =
      6.0 * shape_.layers * further_experts(shape_) * shape_.kind.hidden * shape_.kind.intermediate;
  std::vector<Candidate> ranked =
      rank_streaming(shape_, target.device, limit_us(*this, target.device) * (1 + further_bytes / bytes()));
  ranked.resize(std::min(count, ranked.size()));
  return ranked;
}

const char* DecodeProblem::why_infeasible(const Target& target, const Config& config) const {
  return streaming_cannot_run(shape_, target.device, config);
}

jit::Program DecodeProblem::program(const gpu::Device& device, const Config& config) const {
  const auto& [type, hidden, intermediate, heads, kv_heads, head_size, gelu, output_norms, paged, format,
               packed_head, experts, top, scaling] = shape_.kind;
  const std::string constants = formatted(
      "  static constexpr DecodeKind kind{{.type = Dtype::{}, .hidden = {}, .intermediate = {}, .heads = {}, "
      ".kv_heads = {}, .head_size = {}, .gelu = {}, .output_norms = {}, .paged = {}, .format = "
      "packed::Format{{{}}}, .packed_head = {}, .experts = {}, .top = {}, .scaling = Scaling{{{}}}}};\n",
      type == Dtype::kBf16 ? "kBf16" : "kF16", hidden, intermediate, heads, kv_heads, head_size, gelu,
      output_norms, paged, static_cast<int>(format), packed_head, experts, top, static_cast<int>(scaling));
  jit::Program program = instantiate(config, "decode/launch.h", constants, gpu::architecture(device));
  program.may_spill = true;  // At some sizes, the first choice spills a few registers.
  return program;
}

std::unique_ptr<Trial> DecodeProblem::trial(Workbench& workbench) const {
  return make_trial(shape_, workbench);
}

const char* DecodeProblem::slow_checks() const { return check_file(); }

ProblemPtr problem_of_fields(const FieldValues& given) {
  const auto size = [&](const char* name, int most, int otherwise = 0) {
    return static_cast<int>(given.size(name, most, otherwise));
  };
  const std::string_view activation = given.word("activation", "silu");
  if (!is_one_of(activation, {"silu", "gelu_tanh"}))
    fail(Cause::kBadInput, "activation is \"{}\"; expected silu or gelu_tanh", activation);
  const int heads = size("heads", kMaxDecodeRows);
  const Dtype type = parse_dtype(given.word("dtype", "f16"));
  const Shape shape{.kind = {.type = type,
                             .hidden = size("hidden", kMaxDecodeRows),
                             .intermediate = size("intermediate", kMaxDecodeRows),
                             .heads = heads,
                             .kv_heads = size("kv_heads", kMaxDecodeRows, heads),
                             .head_size = size("d", kMaxDecodeRows),
                             .gelu = int{activation == "gelu_tanh"},
                             .output_norms = int{given.flag("output_norms")},
                             .paged = int{given.flag("paged")},
                             .format = gemm::parse_format(given.word("weights", "dense"), type),
                             .packed_head = int{given.flag("packed_head")},
                             .experts = size("experts", kMaxDecodeRows),
                             .top = size("top", kMaxDecodeRows),
                             .scaling = gemm::parse_scaling(given.word("scales", "none"))},
                    .tokens = size("tokens", kMaxDecodeTokens, Shape{}.tokens),
                    .context = size("context", kMaxContext, Shape{}.context),
                    .layers = size("layers", kMaxDecodeLayers, Shape{}.layers)};
  if (const std::string reason = unsupported(shape); !reason.empty()) fail(Cause::kBadInput, "{}", reason);
  return std::make_shared<DecodeProblem>(shape);
}

}  // namespace tilehound::decode
