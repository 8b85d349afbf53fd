#include "ops/moe/problem.hpp"

#include <algorithm>

#include "base/hash.hpp"
#include "ops/gemm/packing.hpp"
#include "ops/moe/gather_model.hpp"
#include "ops/moe/operation.hpp"
#include "ops/moe/timed_routing.hpp"
#include "ops/moe/trial.hpp"
#include "ops/types.hpp"

namespace tilehound::moe {
namespace {

// In the order of their enums.
constexpr std::array kActivationNames{"swiglu", "geglu", "geglu_tanh", "relu2"};
constexpr std::array kFormatNames{"plain", "fp8"};

template <class Enum, size_t kCount>
Enum read_word(const FieldValues& given, const char* field, const std::array<const char*, kCount>& names) {
  const std::string_view word = given.word(field, names[0]);
  const auto found = std::ranges::find(names, word);
  if (found == names.end()) {
    fail(Cause::kBadInput, "{} is \"{}\"; expected {}", field, word,
         join(std::vector<std::string>(names.begin(), names.end()), " or "));
  }
  return static_cast<Enum>(found - names.begin());
}

const char* activation_name(const MoeKind& kind) {
  return kActivationNames.at(static_cast<size_t>(kind.activation));
}
const char* format_name(const MoeKind& kind) { return kFormatNames.at(static_cast<size_t>(kind.weights)); }

}  // namespace

std::string unsupported(const Shape& shape) {
  const MoeKind& kind = shape.kind;
  if (kind.type != Dtype::kF16 && kind.type != Dtype::kBf16)
    return "a mixture of experts takes only f16 or bf16";
  if (kind.format == packed::Format::kLossless || packed::is_sparse(kind.format))
    return "experts cannot be lossless or 2:4";
  if (kind.fp8() && kind.is_packed())
    return "packed weights have their own scales, so their format must be plain";
  if (kind.is_packed() && kind.transposed != 0) return "packed weights cannot be transposed";
  if (kind.fp8() && kind.transposed != 0) return "only plain weights can be transposed";
  const int multiple = kind.fp8() ? kMoeScaleBlock : kind.is_packed() ? packed::kStripRows : 8;
  for (const auto& [name, size] :
       {std::pair("hidden", shape.hidden), std::pair("intermediate", shape.intermediate)}) {
    if (size < multiple || size % multiple != 0 || size > kMaxMoeWidth)
      return formatted("the {} size is {}; expected a multiple of {}, up to {}", name, size, multiple,
                       kMaxMoeWidth);
  }
  if (shape.experts < 1 || shape.experts > kMaxExperts)
    return formatted("experts is {}; expected 1 to {}", shape.experts, kMaxExperts);
  if (shape.top < 1 || shape.top > kMaxMoeTop)
    return formatted("top is {}; expected 1 to {}", shape.top, kMaxMoeTop);
  if (shape.tokens > kMaxMoePairs / shape.top) {
    return formatted("tokens is {}; with a top of {} the limit is {}, so split the call", shape.tokens,
                     shape.top, kMaxMoePairs / shape.top);
  }
  return "";
}

const Operation& MoeProblem::operation() const { return kOperation; }

std::vector<Problem::Value> MoeProblem::fields() const {
  const MoeKind& kind = shape_.kind;
  return {{"op", "moe"},
          {"tokens", shape_.tokens},
          {"experts", shape_.experts},
          {"top", shape_.top},
          {"hidden", shape_.hidden},
          {"intermediate", shape_.intermediate},
          {"ranks", shape_.ranks},
          {"dtype", std::string(to_string(kind.type))},
          {"format", format_name(kind)},
          {"weights", std::string(gemm::to_string(kind.format))},
          {"activation", activation_name(kind)},
          {"interleaved", kind.interleaved},
          {"transposed", kind.transposed}};
}

std::string MoeProblem::label() const {
  const MoeKind& kind = shape_.kind;
  std::string text = formatted("moe t{} e{}/{} {}x{} {}", shape_.tokens, shape_.top, shape_.experts,
                               shape_.hidden, shape_.intermediate, to_string(kind.type));
  if (shape_.ranks > 1) text += formatted(" r{}", shape_.ranks);
  if (kind.weights != MoeWeights::kPlain) text += formatted(" {}", format_name(kind));
  if (kind.is_packed()) text += formatted(" {}", gemm::to_string(kind.format));
  if (kind.activation != MoeActivation::kSwiglu) text += formatted(" {}", activation_name(kind));
  return text + (kind.interleaved != 0 ? " interleaved" : "") + (kind.transposed != 0 ? " transposed" : "");
}

Signature MoeProblem::signature() const {
  const auto& [type, weights, activation, interleaved, transposed, format] = shape_.kind;
  return {hash_of(kMoeLaunchVersion, type, weights, activation, interleaved, transposed, format,
                  shape_.experts, shape_.top, shape_.hidden, shape_.intermediate, shape_.ranks),
          shape_.tokens,
          {shape_.tokens, shape_.experts, shape_.hidden, shape_.intermediate}};
}

double MoeProblem::flops() const { return 2 * timed_load(shape_).pairs * shape_.expert_weights(); }

double MoeProblem::bytes() const {
  return timed_load(shape_).experts * shape_.expert_weights() * shape_.weight_bytes() +
         4.0 * shape_.tokens * shape_.hidden;
}

ProblemPtr MoeProblem::with_tokens(int64_t tokens) const {
  Shape other = shape_;
  other.tokens = static_cast<int>(std::min<int64_t>(tokens, kMaxMoePairs / shape_.top));
  return std::make_shared<MoeProblem>(other);
}

std::vector<Candidate> MoeProblem::propose(const Target& target, size_t count) const {
  if (target.objective.constraints.sms > 0) return {};
  std::vector<Candidate> ranked = rank_gather(shape_, target.device);
  ranked.resize(std::min(count, ranked.size()));
  return ranked;
}

const char* MoeProblem::why_infeasible(const Target& target, const Config& config) const {
  if (target.objective.constraints.sms > 0) return kNoSmLimit;
  return gather_cannot_run(shape_, target.device, config);
}

jit::Program MoeProblem::program(const gpu::Device& device, const Config& config) const {
  const auto& [type, weights, activation, interleaved, transposed, format] = shape_.kind;
  const std::string constants = formatted(
      "  static constexpr MoeKind kind{{.type = Dtype::{}, .weights = MoeWeights({}), .activation = "
      "MoeActivation({}), .interleaved = {}, .transposed = {}, .format = packed::Format({})}};\n",
      type == Dtype::kBf16 ? "kBf16" : "kF16", static_cast<int>(weights), static_cast<int>(activation),
      interleaved, transposed, static_cast<int>(format));
  jit::Program program = instantiate(config, "moe/launch.h", constants, gpu::architecture(device));
  if (shape_.kind.fp8()) program.source.insert(0, "#define TILEHOUND_FP8\n");
  return program;
}

Config MoeProblem::general_config(const gpu::Device& /*device*/) const { return general_gather_config(); }

Profile MoeProblem::profile(const Target& target, const Config& config) const {
  return gather_profile(shape_, target.device, config);
}

std::unique_ptr<Trial> MoeProblem::trial(Workbench& workbench) const { return make_trial(shape_, workbench); }

const char* MoeProblem::slow_checks() const { return check_file(); }

ProblemPtr problem_of_fields(const FieldValues& given) {
  const auto size = [&](const char* name, int most, int otherwise = 0) {
    return static_cast<int>(given.size(name, most, otherwise));
  };
  Shape shape{.kind = {.type = parse_dtype(given.word("dtype", "f16")),
                       .weights = read_word<MoeWeights>(given, "format", kFormatNames),
                       .activation = read_word<MoeActivation>(given, "activation", kActivationNames),
                       .transposed = int{given.flag("transposed")}},
              .tokens = size("tokens", kMaxMoePairs, 1),
              .experts = size("experts", kMaxExperts),
              .top = size("top", kMaxMoeTop),
              .hidden = size("hidden", kMaxMoeWidth),
              .intermediate = size("intermediate", kMaxMoeWidth),
              .ranks = size("ranks", kMaxRanks, 1)};
  shape.kind.format = gemm::parse_format(given.word("weights", "dense"), shape.kind.type);
  shape.kind.interleaved = int{shape.kind.gated() && given.flag("interleaved")};
  if (const std::string reason = unsupported(shape); !reason.empty()) fail(Cause::kBadInput, "{}", reason);
  return std::make_shared<MoeProblem>(shape);
}

}  // namespace tilehound::moe
