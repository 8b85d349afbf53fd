#include "ops/route/operation.hpp"

#include "ops/route/call.hpp"
#include "ops/route/guide.hpp"
#include "ops/route/kernel.hpp"

namespace tilehound::route {
namespace {

const RouteCall& as_route(const Call& call) { return static_cast<const RouteCall&>(call); }

class RouteLauncher final : public Launcher {
 public:
  RouteLauncher(const jit::Cubin& cubin, const gpu::Device& device) : kernel_(cubin, device) {}

  size_t scratch_bytes(const Call& /*call*/) const override { return 0; }

  void launch(const Call& call, const Pointers& at, void* /*scratch*/, CUstream stream,
              int /*sm_limit*/) const override {
    kernel_.launch(as_route(call).params_at(at), stream);
  }

 private:
  Kernel kernel_;
};

class RouteSolution final : public Solution {
 public:
  explicit RouteSolution(jit::CubinPtr cubin) : cubin_(std::move(cubin)), kind_(read_launch(*cubin_).kind) {}

  bool can_run(const Call& call, const Demands& demands, const gpu::Device& /*device*/) const override {
    return as_route(call).problem().shape().kind == kind_ && !demands.constraints.any();
  }

  std::unique_ptr<Launcher> load(const gpu::Device& device) const override {
    return std::make_unique<RouteLauncher>(*cubin_, device);
  }

 private:
  jit::CubinPtr cubin_;
  RouteKind kind_;
};

constexpr Field kFields[] = {
    {"tokens"},     {"experts", Field::kSize, true}, {"top", Field::kSize, true}, {"groups"},
    {"top_groups"}, {"dtype", Field::kType},         {"sigmoid", Field::kFlag}};

constexpr const char* kOperandNames[] = {"logits", "bias", "expert_ids", "expert_weights"};

}  // namespace

const Operation kOperation{
    .name = "route",
    .title = "routing",
    .legend = "Routing chooses the top experts of each token, from the best groups.",
    .baselines = "missing: no library of NVIDIA's has it.",
    .tokens = "number of tokens",
    .fields = kFields,
    .operands = kOperandNames,
    .make_problem = problem_of_fields,
    .read_call = [](const void* args) -> std::unique_ptr<Call> {
      return std::make_unique<RouteCall>(static_cast<const tilehound_route_args*>(args), Purpose::kLaunch);
    },
    .read_solution = [](const jit::CubinPtr& cubin, std::string_view /*config*/)
        -> std::unique_ptr<Solution> { return std::make_unique<RouteSolution>(cubin); },
    .guide = guide};

}  // namespace tilehound::route
