// tilehound_cross_entropy_args, checked.
#pragma once

#include "ops/arguments.hpp"
#include "ops/cross_entropy/problem.hpp"

namespace tilehound::cross_entropy {

class CrossEntropyCall final : public Call {
 public:
  // Allocates nothing unless it throws.
  CrossEntropyCall(const tilehound_cross_entropy_args* given, Purpose purpose);

  const CrossEntropyProblem& problem() const override { return problem_; }
  bool empty() const override { return params_.rows == 0; }
  Pointers pointers() const override;
  ProblemPtr rounded() const override;
  uint64_t route_key() const override;

  CrossEntropyParams params_at(const Pointers& at) const;

 private:
  CrossEntropyParams params_;
  CrossEntropyProblem problem_;
};

}  // namespace tilehound::cross_entropy
