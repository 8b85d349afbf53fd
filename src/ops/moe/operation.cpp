#include "ops/moe/operation.hpp"

#include "ops/cubin_solution.hpp"
#include "ops/moe/call.hpp"
#include "ops/moe/guide.hpp"

namespace tilehound::moe {
namespace {

struct MoeRules {
  MoeLaunch described;

  bool can_run(const MoeCall& call, const Demands& demands, const gpu::Device& /*device*/) const {
    return cannot_run(described, call.problem().shape(), demands.constraints) == nullptr;
  }

  static size_t scratch_bytes(const Kernel& kernel, const MoeCall& call) {
    return moe::scratch_bytes(call.problem().shape(), kernel.description());
  }

  static void launch(const Kernel& kernel, const MoeCall& call, const Pointers& at, void* scratch,
                     CUstream stream, int /*sm_limit*/) {
    kernel.launch(call.layer_at(at), scratch, stream);
  }
};

// Qwen3-30B-A3B and Mixtral 8x7B.
std::vector<ProblemPtr> model_suite() {
  std::vector<ProblemPtr> problems;
  for (const MoeProblem& model :
       {MoeProblem({{}, 1, 128, 8, 2048, 768}), MoeProblem({{}, 1, 8, 2, 4096, 14336})}) {
    for (const int tokens : {1, 16, 128, 1024, 8192}) problems.push_back(model.with_tokens(tokens));
  }
  return problems;
}

constexpr Field kFields[] = {{"tokens"},
                             {"experts", Field::kSize, true},
                             {"top", Field::kSize, true},
                             {"hidden", Field::kSize, true},
                             {"intermediate", Field::kSize, true},
                             {"ranks"},
                             {"dtype", Field::kType},
                             {"format", Field::kWord},
                             {"weights", Field::kWord},
                             {"activation", Field::kWord},
                             {"interleaved", Field::kFlag},
                             {"transposed", Field::kFlag}};

constexpr const char* kOperandNames[] = {"x",
                                         "y",
                                         "expert_ids",
                                         "expert_weights",
                                         "gate_up",
                                         "down",
                                         "gate_up_bias",
                                         "down_bias",
                                         "gate_up_scales",
                                         "down_scales"};

constexpr Suite kSuites[] = {{"moe", model_suite}};

}  // namespace

const Operation kOperation{
    .name = "moe",
    .title = "mixture of experts",
    .legend =
        "A mixture of experts has tokens t, experts e (for each token / on this GPU), a hidden x an "
        "intermediate size, and ranks r of expert parallelism.",
    .baselines =
        "missing: no library of NVIDIA's has the whole layer, so compare it with the hardware limit.",
    .tokens = "number of tokens",
    .fields = kFields,
    .operands = kOperandNames,
    .has_constraints = true,
    .needs_scratch = true,
    .make_problem = problem_of_fields,
    .read_call = read_call_as<MoeCall, tilehound_moe_args>,
    .read_solution = read_solution_as<MoeCall, Kernel, MoeRules, read_launch>,
    .suites = kSuites,
    .guide = guide};

}  // namespace tilehound::moe
