// Attention as a Problem. Its tokens() are its keys; with_tokens() also sets the queries if they are as many.
#pragma once

#include "ops/attention/space.hpp"
#include "ops/fields.hpp"
#include "ops/problem.hpp"

namespace tilehound::attention {

class AttentionProblem final : public Problem {
 public:
  AttentionProblem() = default;
  explicit AttentionProblem(const Shape& shape) : shape_(canonical(shape)) {}

  const Shape& shape() const { return shape_; }

  const Operation& operation() const override;
  std::vector<Value> fields() const override;
  std::string text() const override;
  std::string label() const override;
  Signature signature() const override;
  double flops() const override;
  double bytes() const override;
  ProblemPtr with_tokens(int64_t tokens) const override;
  std::vector<Candidate> propose(const Target& target, size_t count) const override;
  std::vector<Candidate> neighbours(const Target& target, const Config& config) const override;
  jit::Program program(const gpu::Device& device, const Config& config) const override;
  Config general_config(const gpu::Device& device) const override;
  Profile profile(const Target& target, const Config& config) const override;
  std::string genre() const override {
    return shape_.features.fp8_cache ? "8-bit cache" : shape_.features.paged ? "paged" : Problem::genre();
  }
  bool has_baseline() const override {
    return !shape_.features.softcap && !shape_.features.sinks && !shape_.features.paged;
  }
  std::unique_ptr<Trial> trial(Workbench& workbench) const override;
  const char* slow_checks() const override;

 private:
  const char* why_infeasible(const Target& target, const Config& config) const override;
  Query query(const Target& target) const {
    return {shape_, target.device, target.objective.mode, target.scratch};
  }

  Shape shape_;
};

// These throw Cause::kBadInput if the shape is unsupported.
ProblemPtr make_problem(const Shape& shape);
ProblemPtr problem_of_fields(const FieldValues& given);

// Null if `problem` is of another operation.
const Shape* shape_of(const Problem& problem);

}  // namespace tilehound::attention
