// tilehound_weight_gradient_args, checked.
#pragma once

#include "ops/arguments.hpp"
#include "ops/weight_gradient/problem.hpp"

namespace tilehound::weight_gradient {

class GradientCall final : public Call {
 public:
  // Allocates nothing unless it throws.
  GradientCall(const tilehound_weight_gradient_args* given, Purpose purpose);

  const GradientProblem& problem() const override { return problem_; }
  bool empty() const override { return params_.groups == 0 || params_.height == 0 || params_.width == 0; }
  Pointers pointers() const override { return {params_.a, params_.b, params_.group_ends, params_.d}; }
  ProblemPtr rounded() const override { return problem_.with_tokens(rounded_rows()); }
  uint64_t route_key() const override;

  WeightGradientParams params_at(const Pointers& at) const;

 private:
  int rounded_rows() const { return bucket_of(problem_.shape().rows, 1, kMaxRows); }

  WeightGradientParams params_;
  GradientProblem problem_;
};

}  // namespace tilehound::weight_gradient
