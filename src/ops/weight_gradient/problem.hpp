// The gradient of a grouped product's weights as a Problem. Its tokens() are the rows of all groups.
#pragma once

#include "ops/problem.hpp"
#include "weight_gradient/launch.h"

namespace tilehound::weight_gradient {

constexpr int kMaxRows = 1 << 30;
constexpr int kMaxGroups = 1 << 16;
constexpr int kMaxSide = 1 << 23;

struct Shape {
  int rows = 1;
  int groups = 1;
  int height = 8;
  int width = 8;
  Dtype type = Dtype::kF16;

  double output_elements() const { return 1.0 * groups * height * width; }
};

// Why no kernel can take it; null if one can.
const char* unsupported(const Shape& shape);

class GradientProblem final : public Problem {
 public:
  GradientProblem() = default;
  explicit GradientProblem(const Shape& shape) : shape_(shape) {}

  const Shape& shape() const { return shape_; }

  const Operation& operation() const override;
  std::vector<Value> fields() const override;
  std::string label() const override;
  Signature signature() const override;
  double flops() const override { return 2.0 * shape_.rows * shape_.height * shape_.width; }
  double bytes() const override;
  ProblemPtr with_tokens(int64_t tokens) const override;

  std::vector<Candidate> propose(const Target& target, size_t count) const override;
  jit::Program program(const gpu::Device& device, const Config& config) const override;
  bool has_baseline() const override { return false; }
  std::unique_ptr<Trial> trial(Workbench& workbench) const override;

 private:
  Shape shape_;
};

}  // namespace tilehound::weight_gradient
