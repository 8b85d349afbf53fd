#include "ops/attention_backward/operation.hpp"

#include "ops/attention_backward/call.hpp"
#include "ops/attention_backward/guide.hpp"
#include "ops/attention_backward/kernel.hpp"
#include "ops/cubin_solution.hpp"

namespace tilehound::attention_backward {
namespace {

struct BackwardRules {
  BackwardLaunch described;

  bool can_run(const BackwardCall& call, const Demands& /*demands*/, const gpu::Device& /*device*/) const {
    return cannot_run(described, call.shape().kind, call.params.forward) == nullptr;
  }

  static size_t scratch_bytes(const Kernel& kernel, const BackwardCall& call) {
    return kernel.scratch_bytes(call.params);
  }

  static void launch(const Kernel& kernel, const BackwardCall& call, const Pointers& at, void* scratch,
                     CUstream stream, int /*sm_limit*/) {
    kernel.launch(call.params_at(at), scratch, stream);
  }
};

std::vector<ProblemPtr> training_suite() {
  constexpr int64_t kTokens = 32768;
  constexpr std::array<int, 4> kRows[] = {{16, 16, 128, 0}, {16, 16, 128, 1}, {32, 8, 128, 1},
                                          {32, 32, 64, 0},  {32, 32, 64, 1},  {8, 8, 256, 0},
                                          {8, 8, 256, 1}};
  std::vector<ProblemPtr> problems;
  for (const auto [heads, kv_heads, size, causal] : kRows) {
    for (const int64_t length : {1024, 4096, 16384}) {
      problems.push_back(std::make_shared<BackwardProblem>(Shape{kTokens / length,
                                                                 heads,
                                                                 kv_heads,
                                                                 length,
                                                                 length,
                                                                 {Dtype::kBf16, size},
                                                                 attention::make_mask(causal)}));
    }
  }
  return problems;
}

constexpr Field kFields[] = {{"batch"},
                             {"heads", Field::kSize, true},
                             {"kv_heads"},
                             {"q", Field::kSize, true},
                             {"kv"},
                             {"d", Field::kSize, true},
                             {"dtype", Field::kType},
                             {"mask", Field::kWord},
                             {"lengths", Field::kWord},
                             {"varlen", Field::kFlag},
                             {"key_ranges", Field::kFlag},
                             {"softcap", Field::kFlag},
                             {"causal", Field::kFlag},
                             {"window"},
                             {"before"},
                             {"after"},
                             {"bottom_right", Field::kFlag}};

constexpr const char* kOperandNames[] = {
    "q", "k", "v", "o", "lse", "d_o", "dq", "dk", "dv", "query_starts", "key_starts", "key_ranges"};

constexpr Suite kSuites[] = {{"attention-backward", training_suite}};

}  // namespace

const Operation kOperation{
    .name = "attention_backward",
    .title = "attention's backward pass",
    .legend =
        "Attention's backward pass has a batch b, heads h (of queries / of keys), queries q, keys kv and a "
        "head "
        "size d.",
    .baselines = "missing: benchmarks/training.py compares it with cuDNN.",
    .tokens = "number of keys",
    .fields = kFields,
    .operands = kOperandNames,
    .needs_scratch = true,
    .make_problem =
        [](const FieldValues& given) { return backward_of(*attention::problem_of_fields(given)); },
    .read_call = read_call_as<BackwardCall, tilehound_attention_backward_args>,
    .read_solution = read_solution_as<BackwardCall, Kernel, BackwardRules, read_launch>,
    .suites = kSuites,
    .guide = guide};

}  // namespace tilehound::attention_backward
