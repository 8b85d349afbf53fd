// GEMM as a Problem.
#pragma once

#include "ops/fields.hpp"
#include "ops/gemm/shape.hpp"
#include "ops/gemm/space.hpp"
#include "ops/problem.hpp"

namespace tilehound::gemm {

class GemmProblem final : public Problem {
 public:
  GemmProblem() = default;
  // A call's may have a K of 0, and operands that are aligned otherwise than dense ones.
  GemmProblem(const Shape& shape, const Alignment& alignment) : shape_(shape), alignment_(alignment) {}

  const Shape& shape() const { return shape_; }
  const Alignment& alignment() const { return alignment_; }

  const Operation& operation() const override;
  std::vector<Value> fields() const override;
  std::string text() const override;
  std::string label() const override;
  Signature signature() const override;
  double flops() const override;
  double relative_rate(const gpu::Device& device) const override;
  double bytes() const override;
  ProblemPtr with_tokens(int64_t tokens) const override;
  std::vector<Candidate> propose(const Target& target, size_t count) const override;
  std::vector<Candidate> neighbours(const Target& target, const Config& config) const override;
  jit::Program program(const gpu::Device& device, const Config& config) const override;
  Config general_config(const gpu::Device& device) const override;
  Profile profile(const Target& target, const Config& config) const override;
  std::string genre() const override;
  bool is_tunable() const override;
  bool has_baseline() const override {
    return !shape_.kind.is_packed() && shape_.kind.scaling != Scaling::kDynamic;
  }
  std::unique_ptr<Trial> trial(Workbench& workbench) const override;
  const char* slow_checks() const override;

 private:
  const char* why_infeasible(const Target& target, const Config& config) const override;
  Query query(const Target& target) const;

  Shape shape_;
  Alignment alignment_;
};

// Throws Cause::kBadInput unless every size is from 1 to kMaxExtent and the types are supported.
ProblemPtr make_problem(const Shape& shape);
ProblemPtr problem_of_fields(const FieldValues& given);

// Null if `problem` is of another operation.
const Shape* shape_of(const Problem& problem);

}  // namespace tilehound::gemm
