// A mixture-of-experts layer as a problem.
#pragma once

#include "moe/launch.h"
#include "ops/fields.hpp"
#include "ops/problem.hpp"

namespace tilehound::moe {

constexpr int kMaxRanks = 512;
constexpr const char* kNoSmLimit = "a mixture of experts has no SM limit";

struct Shape {
  MoeKind kind;
  int tokens = 1;
  int experts = 1;  // On this GPU.
  int top = 1;
  int hidden = 0;
  int intermediate = 0;
  int ranks = 1;  // Of expert parallelism. Tokens choose among the experts of all.

  int pairs() const { return tokens * top; }
  int up_outputs() const { return kind.gated() ? 2 * intermediate : intermediate; }
  double weight_bytes() const {
    const packed::Layout layout(kind.format);
    return kind.is_packed() ? 1.0 * layout.bytes / layout.depth / packed::kStripRows : kind.fp8() ? 1 : 2;
  }
  double expert_weights() const { return static_cast<double>(hidden) * (up_outputs() + intermediate); }
};

// Why no kernel can take it; empty if one can.
std::string unsupported(const Shape& shape);

class MoeProblem final : public Problem {
 public:
  MoeProblem() = default;
  explicit MoeProblem(const Shape& shape) : shape_(shape) {}

  const Shape& shape() const { return shape_; }

  const Operation& operation() const override;
  std::vector<Value> fields() const override;
  std::string label() const override;
  Signature signature() const override;
  // These two are of the routing that is timed.
  double flops() const override;
  double bytes() const override;
  double relative_rate(const gpu::Device& /*device*/) const override { return shape_.kind.fp8() ? 2 : 1; }
  ProblemPtr with_tokens(int64_t tokens) const override;

  std::vector<Candidate> propose(const Target& target, size_t count) const override;
  jit::Program program(const gpu::Device& device, const Config& config) const override;
  Config general_config(const gpu::Device& device) const override;
  Profile profile(const Target& target, const Config& config) const override;
  std::string genre() const override {
    return shape_.kind.is_packed() ? "packed" : shape_.kind.fp8() ? "8-bit" : "16-bit";
  }
  bool has_baseline() const override { return false; }
  std::unique_ptr<Trial> trial(Workbench& workbench) const override;
  const char* slow_checks() const override;

 private:
  const char* why_infeasible(const Target& target, const Config& config) const override;

  Shape shape_;
};

ProblemPtr problem_of_fields(const FieldValues& given);

}  // namespace tilehound::moe
