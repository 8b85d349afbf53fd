#include "ops/attention_backward/problem.hpp"

#include "base/hash.hpp"
#include "ops/attention_backward/operation.hpp"
#include "ops/attention_backward/relay_model.hpp"
#include "ops/attention_backward/trial.hpp"

namespace tilehound::attention_backward {
namespace {

std::string renamed(const std::string& forward) {
  return std::string(kOperation.name) + forward.substr(forward.find_first_of(": "));
}

}  // namespace

BackwardProblem::BackwardProblem(Shape shape) {
  shape.features.sinks = false;
  forward_ = attention::AttentionProblem(shape);
}

const Operation& BackwardProblem::operation() const { return kOperation; }

std::vector<Problem::Value> BackwardProblem::fields() const {
  std::vector<Value> all = forward_.fields();
  all.front().second = std::string(kOperation.name);
  return all;
}

std::string BackwardProblem::text() const { return renamed(forward_.text()); }
std::string BackwardProblem::label() const { return renamed(forward_.label()); }

Signature BackwardProblem::signature() const {
  Signature signature = forward_.signature();
  signature.series = hash_of(kBackwardLaunchVersion, signature.series);
  return signature;
}

ProblemPtr BackwardProblem::with_tokens(int64_t tokens) const {
  return backward_of(*forward_.with_tokens(tokens));
}

std::vector<Candidate> BackwardProblem::propose(const Target& target, size_t count) const {
  if (target.objective.constraints.any()) return {};
  std::vector<Candidate> ranked = rank_relay(shape(), target.device);
  ranked.resize(std::min(count, ranked.size()));
  return ranked;
}

jit::Program BackwardProblem::program(const gpu::Device& device, const Config& config) const {
  const std::string constants = formatted(
      "  static constexpr AttentionKind kind{{.type = Dtype::{}, .head_size = {}}};\n"
      "  static constexpr bool softcap = {};\n",
      shape().kind.type == Dtype::kBf16 ? "kBf16" : "kF16", shape().kind.head_size, shape().features.softcap);
  return instantiate(config, "attention_backward/launch.h", constants, gpu::architecture(device));
}

Profile BackwardProblem::profile(const Target& target, const Config& config) const {
  return relay_profile(shape(), target.device, config);
}

std::unique_ptr<Trial> BackwardProblem::trial(Workbench& workbench) const {
  return attention_backward::make_trial(shape(), workbench);
}

const char* unsupported(const Shape& shape) {
  if (shape.features.paged) return "attention over a paged cache has no backward pass";
  // Units, and tiles in scratch memory, are counted in 31 bits.
  const int64_t tiles = shape.batch * shape.heads * (std::max(shape.queries, shape.keys) / 64 + 2);
  return tiles > 1 << 28 ? "the gradients have too many tiles" : nullptr;
}

ProblemPtr backward_of(const Problem& forward) {
  const Shape& shape = *attention::shape_of(forward);
  if (const char* reason = attention_backward::unsupported(shape)) fail(Cause::kBadInput, "{}", reason);
  return std::make_shared<BackwardProblem>(shape);
}

}  // namespace tilehound::attention_backward
