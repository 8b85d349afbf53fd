// tilehound_route_args, checked.
#pragma once

#include "ops/arguments.hpp"
#include "ops/route/problem.hpp"

namespace tilehound::route {

class RouteCall final : public Call {
 public:
  RouteCall(const tilehound_route_args* given, Purpose purpose);

  const RouteProblem& problem() const override { return problem_; }
  bool empty() const override { return params_.tokens == 0; }
  Pointers pointers() const override { return {params_.logits, params_.bias, params_.ids, params_.weights}; }
  // One kernel suits any number of tokens.
  ProblemPtr rounded() const override { return problem_.with_tokens(1); }
  uint64_t route_key() const override { return problem_.signature().series; }

  RouteParams params_at(const Pointers& at) const;

 private:
  RouteParams params_;
  RouteProblem problem_;
};

}  // namespace tilehound::route
