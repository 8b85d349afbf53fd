// The choice of each token's experts as a problem.
#pragma once

#include "ops/fields.hpp"
#include "ops/problem.hpp"
#include "route/launch.h"

namespace tilehound::route {

struct Shape {
  RouteKind kind;
  int tokens = 1;
  int top = 1;
  int top_groups = 1;
};

// Throws Cause::kBadInput if no choice is possible.
void check_choice(const Shape& shape);

class RouteProblem final : public Problem {
 public:
  RouteProblem() = default;
  explicit RouteProblem(const Shape& shape) : shape_(shape) {}

  const Shape& shape() const { return shape_; }

  const Operation& operation() const override;
  std::vector<Value> fields() const override;
  Signature signature() const override;
  double flops() const override { return 1.0 * shape_.tokens * shape_.kind.experts * shape_.top; }
  double bytes() const override;
  ProblemPtr with_tokens(int64_t tokens) const override;

  std::vector<Candidate> propose(const Target& target, size_t count) const override;
  jit::Program program(const gpu::Device& device, const Config& config) const override;
  bool has_baseline() const override { return false; }
  std::unique_ptr<Trial> trial(Workbench& workbench) const override;

 private:
  Shape shape_;
};

ProblemPtr problem_of_fields(const FieldValues& given);

}  // namespace tilehound::route
