// Cross-entropy with its gradient as a Problem. Its tokens() are its rows.
#pragma once

#include "cross_entropy/launch.h"
#include "ops/problem.hpp"

namespace tilehound::cross_entropy {

constexpr int kMaxExtent = 1 << 29;

struct Shape {
  int rows = 1;
  int classes = 1;
  Dtype type = Dtype::kF16;
};

// Why no kernel can take it; null if one can.
const char* unsupported(const Shape& shape);

class CrossEntropyProblem final : public Problem {
 public:
  CrossEntropyProblem() = default;
  explicit CrossEntropyProblem(const Shape& shape) : shape_(shape) {}

  const Shape& shape() const { return shape_; }

  const Operation& operation() const override;
  std::vector<Value> fields() const override;
  std::string label() const override;
  Signature signature() const override;
  double flops() const override { return 8.0 * shape_.rows * shape_.classes; }
  double bytes() const override { return 2.0 * size_of(shape_.type) * shape_.rows * shape_.classes; }
  ProblemPtr with_tokens(int64_t tokens) const override;

  std::vector<Candidate> propose(const Target& target, size_t count) const override;
  Profile profile(const Target& target, const Config& config) const override;
  jit::Program program(const gpu::Device& device, const Config& config) const override;
  bool has_baseline() const override { return false; }
  std::unique_ptr<Trial> trial(Workbench& workbench) const override;

 private:
  Shape shape_;
};

}  // namespace tilehound::cross_entropy
