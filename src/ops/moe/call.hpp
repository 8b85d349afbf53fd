// tilehound_moe_args, checked.
#pragma once

#include "ops/arguments.hpp"
#include "ops/moe/kernel.hpp"

namespace tilehound::moe {

class MoeCall final : public Call {
 public:
  MoeCall(const tilehound_moe_args* given, Purpose purpose);

  const MoeProblem& problem() const override { return problem_; }
  bool empty() const override { return layer_.shape.tokens == 0; }
  Pointers pointers() const override;
  ProblemPtr rounded() const override { return problem_.with_tokens(rounded_tokens()); }
  uint64_t route_key() const override;

  Layer layer_at(const Pointers& at) const;

 private:
  int rounded_tokens() const { return bucket_of(layer_.shape.tokens, 1, kMaxMoePairs); }

  Layer layer_;
  MoeProblem problem_;
};

}  // namespace tilehound::moe
