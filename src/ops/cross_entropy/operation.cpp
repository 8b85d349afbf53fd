#include "ops/cross_entropy/operation.hpp"

#include "ops/cross_entropy/call.hpp"
#include "ops/cross_entropy/guide.hpp"
#include "ops/cross_entropy/kernel.hpp"
#include "ops/cubin_solution.hpp"
#include "ops/types.hpp"

namespace tilehound::cross_entropy {
namespace {

struct CrossEntropyRules {
  CrossEntropyLaunch described;

  bool can_run(const CrossEntropyCall& call, const Demands& /*demands*/,
               const gpu::Device& /*device*/) const {
    return call.problem().shape().type == described.type;
  }

  static size_t scratch_bytes(const Kernel& /*kernel*/, const CrossEntropyCall& /*call*/) { return 0; }

  static void launch(const Kernel& kernel, const CrossEntropyCall& call, const Pointers& at,
                     void* /*scratch*/, CUstream stream, int /*sm_limit*/) {
    kernel.launch(call.params_at(at), stream);
  }
};

ProblemPtr problem_of_fields(const FieldValues& given) {
  const Shape shape{static_cast<int>(given.size("rows", kMaxExtent)),
                    static_cast<int>(given.size("classes", kMaxExtent)),
                    parse_dtype(given.word("dtype", "f16"))};
  if (const char* reason = unsupported(shape)) fail(Cause::kBadInput, "{}", reason);
  return std::make_shared<CrossEntropyProblem>(shape);
}

constexpr Field kFields[] = {
    {"rows", Field::kSize, true}, {"classes", Field::kSize, true}, {"dtype", Field::kType}};

constexpr const char* kOperandNames[] = {"logits", "labels", "losses", "gradients", "weights"};

}  // namespace

const Operation kOperation{
    .name = "cross_entropy",
    .title = "cross-entropy",
    .legend = "Cross-entropy has rows x classes.",
    .baselines = "missing: no library has it, so compare it with the hardware limit.",
    .tokens = "number of rows",
    .fields = kFields,
    .operands = kOperandNames,
    .make_problem = problem_of_fields,
    .read_call = read_call_as<CrossEntropyCall, tilehound_cross_entropy_args>,
    .read_solution = read_solution_as<CrossEntropyCall, Kernel, CrossEntropyRules, read_launch>,
    .guide = guide};

}  // namespace tilehound::cross_entropy
