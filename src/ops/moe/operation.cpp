#include "ops/moe/operation.hpp"

#include "ops/moe/call.hpp"
#include "ops/moe/guide.hpp"

namespace tilehound::moe {
namespace {

const MoeCall& as_moe(const Call& call) { return static_cast<const MoeCall&>(call); }

class MoeLauncher final : public Launcher {
 public:
  MoeLauncher(const jit::Cubin& cubin, const gpu::Device& device) : kernel_(cubin, device) {}

  size_t scratch_bytes(const Call& call) const override {
    return moe::scratch_bytes(as_moe(call).problem().shape(), kernel_.description());
  }

  void launch(const Call& call, const Pointers& at, void* scratch, CUstream stream,
              int /*sm_limit*/) const override {
    kernel_.launch(as_moe(call).layer_at(at), scratch, stream);
  }

 private:
  Kernel kernel_;
};

class MoeSolution final : public Solution {
 public:
  explicit MoeSolution(jit::CubinPtr cubin) : cubin_(std::move(cubin)), launch_(read_launch(*cubin_)) {}

  bool can_run(const Call& call, const Demands& demands, const gpu::Device& /*device*/) const override {
    return cannot_run(launch_, as_moe(call).problem().shape(), demands.constraints) == nullptr;
  }

  std::unique_ptr<Launcher> load(const gpu::Device& device) const override {
    return std::make_unique<MoeLauncher>(*cubin_, device);
  }

 private:
  jit::CubinPtr cubin_;
  MoeLaunch launch_;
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
    .read_call = [](const void* args) -> std::unique_ptr<Call> {
      return std::make_unique<MoeCall>(static_cast<const tilehound_moe_args*>(args), Purpose::kLaunch);
    },
    .read_solution = [](const jit::CubinPtr& cubin, std::string_view /*config*/)
        -> std::unique_ptr<Solution> { return std::make_unique<MoeSolution>(cubin); },
    .suites = kSuites,
    .guide = guide};

}  // namespace tilehound::moe
