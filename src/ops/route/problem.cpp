#include "ops/route/problem.hpp"

#include "base/hash.hpp"
#include "ops/route/operation.hpp"
#include "ops/route/trial.hpp"
#include "ops/types.hpp"

namespace tilehound::route {

void check_choice(const Shape& shape) {
  const RouteKind& kind = shape.kind;
  if (kind.type != Dtype::kF16 && kind.type != Dtype::kBf16 && kind.type != Dtype::kF32)
    fail(Cause::kBadInput, "the logits are {}; expected f16, bf16 or f32", to_string(kind.type));
  if (kind.experts % kind.groups != 0)
    fail(Cause::kBadInput, "groups is {}; expected a divisor of experts, which is {}", kind.groups,
         kind.experts);
  if (shape.top_groups > kind.groups)
    fail(Cause::kBadInput, "top_groups is {}, but there are only {} groups", shape.top_groups, kind.groups);
  if (const int most = kind.experts / kind.groups * shape.top_groups; shape.top < 1 || shape.top > most)
    fail(Cause::kBadInput, "top is {}; expected at least 1, and at most the {} experts to choose from",
         shape.top, most);
}

const Operation& RouteProblem::operation() const { return kOperation; }

std::vector<Problem::Value> RouteProblem::fields() const {
  return {{"op", "route"},
          {"tokens", shape_.tokens},
          {"experts", shape_.kind.experts},
          {"top", shape_.top},
          {"groups", shape_.kind.groups},
          {"top_groups", shape_.top_groups},
          {"dtype", std::string(to_string(shape_.kind.type))},
          {"sigmoid", shape_.kind.sigmoid}};
}

Signature RouteProblem::signature() const {
  const auto& [type, experts, sigmoid, groups] = shape_.kind;
  return {hash_of(kRouteLaunchVersion, type, experts, sigmoid, groups, shape_.top, shape_.top_groups),
          shape_.tokens,
          {shape_.tokens, experts}};
}

double RouteProblem::bytes() const {
  return shape_.tokens * (1.0 * size_of(shape_.kind.type) * shape_.kind.experts + 8.0 * shape_.top);
}

ProblemPtr RouteProblem::with_tokens(int64_t tokens) const {
  Shape other = shape_;
  other.tokens = static_cast<int>(std::min<int64_t>(tokens, kMaxRouteTokens));
  return std::make_shared<RouteProblem>(other);
}

// All take little more than a launch, so they come in the order of their manifest.
std::vector<Candidate> RouteProblem::propose(const Target& target, size_t count) const {
  const Family& family = find_family("rowwise");
  if (!runs_on(family, target.device.compute))
    fail(Cause::kUnavailable, "no kernel for routing runs on {}", target.device.name);
  std::vector<Candidate> ranked;
  for (const int warps : family.knobs.front().values) {
    if (ranked.size() < count && !target.objective.constraints.any())
      ranked.push_back({{&family, {warps}}, 2 * limit_us(*this, target.device)});
  }
  return ranked;
}

jit::Program RouteProblem::program(const gpu::Device& device, const Config& config) const {
  const auto& [type, experts, sigmoid, groups] = shape_.kind;
  return instantiate(
      config, "route/launch.h",
      formatted("  static constexpr RouteKind kind{{.type = Dtype({}), .experts = {}, .sigmoid = {}, "
                ".groups = {}}};\n",
                static_cast<int>(type), experts, sigmoid, groups),
      gpu::architecture(device));
}

std::unique_ptr<Trial> RouteProblem::trial(Workbench& workbench) const {
  return make_trial(shape_, workbench);
}

ProblemPtr problem_of_fields(const FieldValues& given) {
  const auto size = [&](const char* name, int most, int otherwise = 0) {
    return static_cast<int>(given.size(name, most, otherwise));
  };
  const int groups = size("groups", kMaxRouteGroups, 1);
  const Shape shape{.kind = {.type = parse_dtype(given.word("dtype", "f16")),
                             .experts = size("experts", kMaxRoutedExperts),
                             .sigmoid = int{given.flag("sigmoid")},
                             .groups = groups},
                    .tokens = size("tokens", kMaxRouteTokens, 1),
                    .top = size("top", kMaxRouteTop),
                    .top_groups = size("top_groups", kMaxRouteGroups, groups)};
  check_choice(shape);
  return std::make_shared<RouteProblem>(shape);
}

}  // namespace tilehound::route
