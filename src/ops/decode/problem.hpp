// A decoding step as a problem.
#pragma once

#include "decode/launch.h"
#include "ops/fields.hpp"
#include "ops/problem.hpp"

namespace tilehound::decode {

constexpr int kMaxContext = 1 << 29;
constexpr int kFewTokens = 16;  // With more, weights are loaded in boxes.

constexpr int tile_tokens_for(int tokens) {
  return tokens <= 8 ? 8 : tokens <= kFewTokens ? kFewTokens : kMaxDecodeTokens;
}

// The context and the layers say only what is timed. A kernel takes any of either.
struct Shape {
  DecodeKind kind;
  int tokens = 1;
  int context = 1024;  // The cached keys of each sequence.
  int layers = 8;
};

// Each expert's up follows its gate.
inline const void* first_up(const void* gate, const DecodeKind& kind) {
  return reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(gate) +
                                       size_t{2} * kind.intermediate * kind.hidden);
}

// Why no kernel can take it; empty if one can.
std::string unsupported(const Shape& shape);

class DecodeProblem final : public Problem {
 public:
  DecodeProblem() = default;
  explicit DecodeProblem(const Shape& shape) : shape_(shape) {}

  const Shape& shape() const { return shape_; }

  const Operation& operation() const override;
  std::vector<Value> fields() const override;
  std::string label() const override;
  Signature signature() const override;
  double flops() const override;
  double bytes() const override;
  ProblemPtr with_tokens(int64_t tokens) const override;

  std::vector<Candidate> propose(const Target& target, size_t count) const override;
  jit::Program program(const gpu::Device& device, const Config& config) const override;
  std::string genre() const override { return shape_.kind.is_quantised() ? "packed" : "16-bit"; }
  bool has_baseline() const override { return false; }
  std::unique_ptr<Trial> trial(Workbench& workbench) const override;
  const char* slow_checks() const override;

 private:
  const char* why_infeasible(const Target& target, const Config& config) const override;

  Shape shape_;
};

ProblemPtr problem_of_fields(const FieldValues& given);

}  // namespace tilehound::decode
