#include "ops/decode/operation.hpp"

#include "ops/cubin_solution.hpp"
#include "ops/decode/call.hpp"
#include "ops/decode/guide.hpp"
#include "ops/decode/kernel.hpp"

namespace tilehound::decode {
namespace {

struct DecodeRules {
  DecodeLaunch described;

  bool can_run(const DecodeCall& call, const Demands& /*demands*/, const gpu::Device& device) const {
    const Shape& shape = call.problem().shape();
    return cannot_run(described, shape.kind, shape.tokens) == nullptr &&
           described.least_blocks <= device.sms &&
           (described.tokens > kFewTokens) == (shape.tokens > kFewTokens);
  }

  static size_t scratch_bytes(const Kernel& kernel, const DecodeCall& /*call*/) {
    return kernel.description().scratch_bytes;
  }

  static void launch(const Kernel& kernel, const DecodeCall& call, const Pointers& at, void* scratch,
                     CUstream stream, int /*sm_limit*/) {
    kernel.launch(call.params_at(at, scratch), stream);
  }
};

// Llama 3.1 8B and Llama 3.2 1B.
std::vector<ProblemPtr> llama_suite() {
  std::vector<ProblemPtr> problems;
  for (const auto& [kind, layers] : {std::pair(DecodeKind{Dtype::kBf16, 4096, 14336, 32, 8, 128}, 32),
                                     std::pair(DecodeKind{Dtype::kBf16, 2048, 8192, 32, 8, 64}, 16)}) {
    for (const int tokens : {1, 4, 16, 64})
      problems.push_back(std::make_shared<DecodeProblem>(Shape{kind, tokens, 1024, layers}));
  }
  return problems;
}

constexpr Field kFields[] = {{"tokens"},
                             {"hidden", Field::kSize, true},
                             {"intermediate", Field::kSize, true},
                             {"heads", Field::kSize, true},
                             {"kv_heads"},
                             {"d", Field::kSize, true},
                             {"context"},
                             {"layers"},
                             {"dtype", Field::kType},
                             {"activation", Field::kWord},
                             {"output_norms", Field::kFlag},
                             {"paged", Field::kFlag},
                             {"weights", Field::kWord},
                             {"packed_head", Field::kFlag},
                             {"experts"},
                             {"top"},
                             {"scales", Field::kWord}};

constexpr const char* kOperandNames[] = {"x",       "cursors", "frequencies", "k_cache",
                                         "v_cache", "y",       "logits",      "page_table"};

constexpr Suite kSuites[] = {{"decode", llama_suite}};

}  // namespace

const Operation kOperation{
    .name = "decode",
    .title = "decoding",
    .legend =
        "A decoding step has tokens t, a hidden x an intermediate size, heads h (of queries / of keys), a "
        "head size d, "
        "cached keys kv, layers l and perhaps experts e (of a token / in all).",
    .baselines = "missing: no library has a whole step, so compare it with the hardware limit.",
    .tokens = "number of tokens",
    .fields = kFields,
    .operands = kOperandNames,
    .needs_scratch = true,
    .make_problem = problem_of_fields,
    .read_call = read_call_as<DecodeCall, tilehound_decode_args>,
    .read_solution = read_solution_as<DecodeCall, Kernel, DecodeRules, read_launch>,
    .suites = kSuites,
    .guide = guide};

}  // namespace tilehound::decode
