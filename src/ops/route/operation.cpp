#include "ops/route/operation.hpp"

#include "ops/cubin_solution.hpp"
#include "ops/route/call.hpp"
#include "ops/route/guide.hpp"
#include "ops/route/kernel.hpp"

namespace tilehound::route {
namespace {

struct RouteRules {
  RouteLaunch described;

  bool can_run(const RouteCall& call, const Demands& demands, const gpu::Device& /*device*/) const {
    return call.problem().shape().kind == described.kind && !demands.constraints.any();
  }

  static size_t scratch_bytes(const Kernel& /*kernel*/, const RouteCall& /*call*/) { return 0; }

  static void launch(const Kernel& kernel, const RouteCall& call, const Pointers& at, void* /*scratch*/,
                     CUstream stream, int /*sm_limit*/) {
    kernel.launch(call.params_at(at), stream);
  }
};

constexpr Field kFields[] = {
    {"tokens"},     {"experts", Field::kSize, true}, {"top", Field::kSize, true}, {"groups"},
    {"top_groups"}, {"dtype", Field::kType},         {"sigmoid", Field::kFlag}};

constexpr const char* kOperandNames[] = {"logits", "bias", "expert_ids", "expert_weights"};

}  // namespace

const Operation kOperation{.name = "route",
                           .title = "routing",
                           .legend = "Routing chooses the top experts of each token, from the best groups.",
                           .baselines = "missing: no library of NVIDIA's has it.",
                           .tokens = "number of tokens",
                           .fields = kFields,
                           .operands = kOperandNames,
                           .make_problem = problem_of_fields,
                           .read_call = read_call_as<RouteCall, tilehound_route_args>,
                           .read_solution = read_solution_as<RouteCall, Kernel, RouteRules, read_launch>,
                           .guide = guide};

}  // namespace tilehound::route
