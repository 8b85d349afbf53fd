// Attention's backward pass as a Problem. It has the fields of the forward pass, but for pages and sinks.
#pragma once

#include "ops/attention/problem.hpp"

namespace tilehound::attention_backward {

using attention::Shape;

class BackwardProblem final : public Problem {
 public:
  BackwardProblem() = default;
  explicit BackwardProblem(Shape shape);

  const Shape& shape() const { return forward_.shape(); }

  const Operation& operation() const override;
  std::vector<Value> fields() const override;
  std::string text() const override;
  std::string label() const override;
  Signature signature() const override;
  double flops() const override { return 2.5 * forward_.flops(); }
  double bytes() const override { return 2 * forward_.bytes(); }
  ProblemPtr with_tokens(int64_t tokens) const override;

  std::vector<Candidate> propose(const Target& target, size_t count) const override;
  jit::Program program(const gpu::Device& device, const Config& config) const override;
  Profile profile(const Target& target, const Config& config) const override;
  bool has_baseline() const override { return false; }
  std::unique_ptr<Trial> trial(Workbench& workbench) const override;

 private:
  attention::AttentionProblem forward_;
};

// Why no kernel takes a shape that the forward pass takes; null if one does.
const char* unsupported(const Shape& shape);

// The backward pass of a problem of attention. Throws Cause::kBadInput if it is unsupported.
ProblemPtr backward_of(const Problem& forward);

}  // namespace tilehound::attention_backward
