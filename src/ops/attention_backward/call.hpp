// tilehound_attention_backward_args, checked.
#pragma once

#include "attention_backward/launch.h"
#include "ops/attention/call.hpp"
#include "ops/attention_backward/problem.hpp"
#include "tilehound/attention_backward.h"

namespace tilehound::attention_backward {

class BackwardCall final : public Call {
 public:
  // Allocates nothing unless it throws.
  BackwardCall(const tilehound_attention_backward_args* given, Purpose purpose);

  const Problem& problem() const override { return problem_; }
  bool empty() const override { return forward_.empty(); }
  Pointers pointers() const override;
  ProblemPtr rounded() const override;
  uint64_t route_key() const override;

  const Shape& shape() const { return problem_.shape(); }
  BackwardParams params_at(const Pointers& at) const;

  BackwardParams params;

 private:
  BackwardCall(const tilehound_attention_backward_args& args, Purpose purpose);

  attention::AttentionCall forward_;
  BackwardProblem problem_;
};

}  // namespace tilehound::attention_backward
