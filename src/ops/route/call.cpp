#include "ops/route/call.hpp"

#include <cmath>

#include "ops/moe/arguments.hpp"

namespace tilehound::route {

RouteCall::RouteCall(const tilehound_route_args* given, Purpose purpose) {
  const tilehound_route_args args =
      read_struct(given, {}, offsetof(tilehound_route_args, logits_stride), "tilehound_route_args");
  const int groups = std::max(read_extent(args.groups, "groups", kMaxRouteGroups), 1);
  const int top_groups = read_extent(args.top_groups, "top_groups", kMaxRouteGroups);
  const Shape shape{.kind = {.type = read_type(args.type, "type"),
                             .experts = read_extent(args.experts, "experts", kMaxRoutedExperts),
                             .sigmoid = read_switch(args.sigmoid, "sigmoid"),
                             .groups = groups},
                    .tokens = read_extent(args.tokens, "tokens", kMaxRouteTokens),
                    .top = read_extent(args.top, "top", kMaxRouteTop),
                    .top_groups = top_groups > 0 ? top_groups : groups};
  check_choice(shape);
  problem_ = RouteProblem(shape);
  if (!std::isfinite(args.scale)) fail(Cause::kBadInput, "scale is {}; expected a finite number", args.scale);
  if (args.logits_stride < 0 || args.logits_stride >= kMaxSpanBytes / std::max(shape.tokens, 1))
    fail(Cause::kBadInput, "logits_stride is {}; it cannot be negative, or reach past any memory",
         args.logits_stride);
  params_ = {.tokens = shape.tokens,
             .top = shape.top,
             .top_groups = shape.top_groups,
             .group_top = read_constant(args.group_top, "group_top", "1 or 2", std::array{1, 1, 2}),
             .renormalise = read_switch(args.renormalise, "renormalise"),
             .scale = args.scale == 0 ? 1 : args.scale,
             .wide_ids = read_switch(args.wide_ids, "wide_ids"),
             .weight_type = moe::read_weight_type(args.weight_type),
             .stride = args.logits_stride == 0 ? shape.kind.experts : args.logits_stride};
  if (params_.group_top > shape.kind.experts / groups)
    fail(Cause::kBadInput, "group_top is {}, but a group has only one expert", args.group_top);
  if (empty()) return;
  check_pointer(params_.logits = args.logits, "logits", size_of(shape.kind.type), purpose);
  check_alignment(params_.bias = args.bias, "bias", sizeof(float));
  check_pointer(params_.ids = args.expert_ids, "expert_ids", params_.wide_ids != 0 ? 8 : 4, purpose);
  check_pointer(params_.weights = args.expert_weights, "expert_weights", size_of(params_.weight_type),
                purpose);
}

RouteParams RouteCall::params_at(const Pointers& at) const {
  RouteParams placed = params_;
  place(at, placed.logits, placed.bias, placed.ids, placed.weights);
  return placed;
}

}  // namespace tilehound::route
