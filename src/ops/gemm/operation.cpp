#include "ops/gemm/operation.hpp"

#include "ops/cubin_solution.hpp"
#include "ops/gemm/call.hpp"
#include "ops/gemm/constraints.hpp"
#include "ops/gemm/guide.hpp"
#include "ops/gemm/kernel.hpp"
#include "ops/gemm/vendor_solution.hpp"

namespace tilehound::gemm {
namespace {

struct GemmRules {
  GemmLaunch described;
  std::string family;

  bool can_run(const GemmCall& call, const Demands& demands, const gpu::Device& device) const {
    if (!demands.scratch && (described.max_parts > 1 || described.prepass_threads > 0)) return false;
    if (described.cluster_m * described.cluster_n * described.cluster_k > demands.largest_cluster)
      return false;
    if (call.has_separate_halves() && !described.separate_halves) return false;
    if (cannot_run(described, call.kind(), call.params) != nullptr) return false;
    return !demands.constraints.any() ||
           (violation(demands.constraints, described, call.shape()) == nullptr &&
            violation(demands.constraints, family, call.shape(), device) == nullptr);
  }

  static size_t scratch_bytes(const Kernel& kernel, const GemmCall& call) {
    return kernel.scratch_bytes(call.params);
  }

  static void launch(const Kernel& kernel, const GemmCall& call, const Pointers& at, void* scratch,
                     CUstream stream, int sm_limit) {
    kernel.launch(call.params_at(at, scratch), stream, sm_limit);
  }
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
    .read_call = read_call_as<GemmCall, tilehound_gemm_args>,
    .read_solution = [](const jit::CubinPtr& cubin, std::string_view config) -> std::unique_ptr<Solution> {
      return std::make_unique<CubinSolution<GemmCall, Kernel, GemmRules>>(
          cubin, GemmRules{read_launch(*cubin), std::string(parse_record(config).name)});
    },
    .guide = guide,
    .open_vendor = open_cublaslt,
    .untuned_baselines = kUntunedBaselines};

}  // namespace tilehound::gemm
