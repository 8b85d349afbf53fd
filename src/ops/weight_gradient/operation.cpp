#include "ops/weight_gradient/operation.hpp"

#include "ops/cubin_solution.hpp"
#include "ops/types.hpp"
#include "ops/weight_gradient/call.hpp"
#include "ops/weight_gradient/guide.hpp"
#include "ops/weight_gradient/kernel.hpp"

namespace tilehound::weight_gradient {
namespace {

struct GradientRules {
  WeightGradientLaunch described;

  bool can_run(const GradientCall& call, const Demands& demands, const gpu::Device& /*device*/) const {
    return call.problem().shape().type == described.type && described.cluster <= demands.largest_cluster &&
           keeps(demands.constraints, described.cluster);
  }

  static size_t scratch_bytes(const Kernel& /*kernel*/, const GradientCall& /*call*/) {
    return kScratchBytes;
  }

  static void launch(const Kernel& kernel, const GradientCall& call, const Pointers& at, void* scratch,
                     CUstream stream, int sm_limit) {
    kernel.launch(call.params_at(at), scratch, stream, sm_limit);
  }
};

ProblemPtr problem_of_fields(const FieldValues& given) {
  const auto size = [&](const char* name, int most) { return static_cast<int>(given.size(name, most)); };
  const Shape shape{size("rows", kMaxRows), size("groups", kMaxGroups), size("height", kMaxSide),
                    size("width", kMaxSide), parse_dtype(given.word("dtype", "f16"))};
  if (const char* reason = unsupported(shape)) fail(Cause::kBadInput, "{}", reason);
  return std::make_shared<GradientProblem>(shape);
}

constexpr Field kFields[] = {{"rows", Field::kSize, true},
                             {"groups", Field::kSize, true},
                             {"height", Field::kSize, true},
                             {"width", Field::kSize, true},
                             {"dtype", Field::kType}};

constexpr const char* kOperandNames[] = {"a", "b", "group_ends", "d"};

}  // namespace

const Operation kOperation{
    .name = "weight_gradient",
    .title = "a weight gradient",
    .legend = "A weight gradient sums its rows into groups x height x width.",
    .baselines = "missing: benchmarks/training.py compares it with torch._grouped_mm.",
    .tokens = "number of rows",
    .fields = kFields,
    .operands = kOperandNames,
    .has_constraints = true,
    .needs_scratch = true,
    .make_problem = problem_of_fields,
    .read_call = read_call_as<GradientCall, tilehound_weight_gradient_args>,
    .read_solution = read_solution_as<GradientCall, Kernel, GradientRules, read_launch>,
    .guide = guide};

}  // namespace tilehound::weight_gradient
