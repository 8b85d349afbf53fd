#include "ops/gemm/operation.hpp"

#include "ops/gemm/call.hpp"
#include "ops/gemm/constraints.hpp"
#include "ops/gemm/guide.hpp"
#include "ops/gemm/kernel.hpp"
#include "ops/gemm/vendor_solution.hpp"

namespace tilehound::gemm {
namespace {

class GemmLauncher final : public Launcher {
 public:
  GemmLauncher(const jit::Cubin& cubin, const gpu::Device& device) : kernel_(cubin, device) {}

  size_t scratch_bytes(const Call& call) const override {
    return kernel_.scratch_bytes(as_gemm(call).params);
  }

  void launch(const Call& call, const Pointers& at, void* scratch, CUstream stream,
              int sm_limit) const override {
    kernel_.launch(as_gemm(call).params_at(at, scratch), stream, sm_limit);
  }

 private:
  Kernel kernel_;
};

class GemmSolution final : public Solution {
 public:
  GemmSolution(jit::CubinPtr cubin, std::string_view config)
      : cubin_(std::move(cubin)), family_(parse_record(config).name), launch_(read_launch(*cubin_)) {}

  bool can_run(const Call& any, const Demands& demands, const gpu::Device& device) const override {
    const GemmCall& call = as_gemm(any);
    if (!demands.scratch && (launch_.max_parts > 1 || launch_.prepass_threads > 0)) return false;
    if (launch_.cluster_m * launch_.cluster_n * launch_.cluster_k > demands.largest_cluster) return false;
    if (call.has_separate_halves() && !launch_.separate_halves) return false;
    if (cannot_run(launch_, call.kind(), call.params) != nullptr) return false;
    return !demands.constraints.any() ||
           (violation(demands.constraints, launch_, call.shape()) == nullptr &&
            violation(demands.constraints, family_, call.shape(), device) == nullptr);
  }

  std::unique_ptr<Launcher> load(const gpu::Device& device) const override {
    return std::make_unique<GemmLauncher>(*cubin_, device);
  }

 private:
  jit::CubinPtr cubin_;
  std::string family_;
  GemmLaunch launch_;
};

constexpr Field kFields[] = {{"m", Field::kSize, true},    {"n", Field::kSize, true},
                             {"k", Field::kSize, true},    {"batch"},
                             {"dtype", Field::kType},      {"out", Field::kType},
                             {"layout", Field::kWord},     {"epilogue", Field::kWord},
                             {"b_dtype", Field::kType},    {"scales", Field::kWord},
                             {"accumulate", Field::kWord}, {"groups"},
                             {"weights", Field::kWord}};

constexpr const char* kOperandNames[] = {
    "a",        "b",          "c",    "bias",    "d",        "row_scale",   "column_scale", "a_scales",
    "b_scales", "group_ends", "b_up", "bias_up", "b_second", "bias_second", "b_third",      "bias_third"};

// A call with a bias has no "cublas" baseline: frameworks give it to cuBLASLt's heuristic. What cuBLASLt
// cannot do in one call has only one of the last two.
constexpr const char* kUntunedBaselines[] = {"cublas", "lt_heuristic", "unfused", "loop"};

}  // namespace

const Operation kOperation{
    .name = "gemm",
    .title = "GEMM",
    .legend = "Shapes are M×N×K.",
    .baselines =
        "the fastest of cuBLAS (cublas), cuBLASLt's first choice (lt_heuristic) and the best that cuBLASLt "
        "offers (lt_tuned). A program usually gets one of the first two.",
    .tokens = "M",
    .fields = kFields,
    .operands = kOperandNames,
    .has_constraints = true,
    .make_problem = problem_of_fields,
    .read_call = [](const void* args) -> std::unique_ptr<Call> {
      return std::make_unique<GemmCall>(static_cast<const tilehound_gemm_args*>(args), Purpose::kLaunch);
    },
    .read_solution = [](const jit::CubinPtr& cubin, std::string_view config) -> std::unique_ptr<Solution> {
      return std::make_unique<GemmSolution>(cubin, config);
    },
    .guide = guide,
    .open_vendor = open_cublaslt,
    .untuned_baselines = kUntunedBaselines};

}  // namespace tilehound::gemm
