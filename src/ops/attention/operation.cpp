#include "ops/attention/operation.hpp"

#include "ops/attention/call.hpp"
#include "ops/attention/cudnn.hpp"
#include "ops/attention/guide.hpp"
#include "ops/attention/kernel.hpp"
#include "ops/cubin_solution.hpp"

namespace tilehound::attention {
namespace {

struct AttentionRules {
  AttentionLaunch described;

  bool can_run(const AttentionCall& call, const Demands& demands, const gpu::Device& /*device*/) const {
    return (demands.scratch || described.max_parts == 1) && described.cluster <= demands.largest_cluster &&
           cannot_run(described, call.shape().kind, call.params) == nullptr;
  }

  static size_t scratch_bytes(const Kernel& kernel, const AttentionCall& call) {
    return kernel.scratch_bytes(call.params);
  }

  static void launch(const Kernel& kernel, const AttentionCall& call, const Pointers& at, void* scratch,
                     CUstream stream, int /*sm_limit*/) {
    kernel.launch(call.params_at(at, scratch), stream);
  }
};

std::vector<ProblemPtr> prefill_suite() {
  constexpr int64_t kTokens = 32768;
  constexpr std::array<int, 3> kHeads[] = {
      {16, 16, 128}, {32, 8, 128}, {32, 4, 128}, {32, 32, 64}, {8, 8, 256}};
  std::vector<ProblemPtr> problems;
  for (const auto [heads, kv_heads, size] : kHeads) {
    for (const bool causal : {false, true}) {
      for (const int64_t length : {1024, 4096, 8192, 16384, 32768}) {
        problems.push_back(make_problem(
            {kTokens / length, heads, kv_heads, length, length, {Dtype::kBf16, size}, make_mask(causal)}));
      }
    }
  }
  return problems;
}

std::vector<ProblemPtr> decode_suite() {
  std::vector<ProblemPtr> problems;
  for (const int64_t batch : {1, 4, 16, 64}) {
    for (const int64_t keys : {4096, 8192, 16384, 32768})
      problems.push_back(make_problem({batch, 32, 8, 1, keys, {Dtype::kBf16, 128}}));
  }
  return problems;
}

std::vector<ProblemPtr> paged_suite() {
  constexpr std::array<int, 4> kRows[] = {{1, 1, 1024, 16},     {1, 1, 16384, 16},     {16, 1, 1024, 16},
                                          {16, 1, 8192, 16},    {128, 1, 2048, 16},    {16, 4, 8192, 16},
                                          {1, 2048, 16384, 16}, {1, 2048, 16384, 128}, {4, 2048, 2048, 16}};
  std::vector<ProblemPtr> problems;
  for (const auto [batch, queries, keys, page_size] : kRows) {
    problems.push_back(make_problem({batch,
                                     32,
                                     8,
                                     queries,
                                     keys,
                                     {Dtype::kBf16, 128},
                                     make_mask(true),
                                     true,
                                     {.paged = true},
                                     page_size}));
  }
  return problems;
}

constexpr size_t kMaskFields = 5;  // The last ones.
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
                             {"page"},
                             {"cache", Field::kType},
                             {"softcap", Field::kFlag},
                             {"sinks", Field::kFlag},
                             {"causal", Field::kFlag},
                             {"window"},
                             {"before"},
                             {"after"},
                             {"bottom_right", Field::kFlag}};

constexpr const char* kOperandNames[] = {"q",           "k",        "v",       "o",          "query_starts",
                                         "key_starts",  "lse",      "sinks",   "key_ranges", "block_table",
                                         "key_lengths", "k_factor", "v_factor"};

constexpr Suite kSuites[] = {
    {"attention", prefill_suite}, {"attention-decode", decode_suite}, {"attention-paged", paged_suite}};

}  // namespace

std::span<const Field> mask_fields() { return std::span(kFields).last(kMaskFields); }

const Operation kOperation{
    .name = "attention",
    .title = "attention",
    .legend =
        "Attention has a batch b, heads h (of queries / of keys), queries q, keys kv and a head size d.",
    .baselines = "the fastest engine that cuDNN offers for its fused attention (cudnn).",
    .tokens = "number of keys",
    .fields = kFields,
    .operands = kOperandNames,
    .make_problem = problem_of_fields,
    .read_call = read_call_as<AttentionCall, tilehound_attention_args>,
    .read_solution = read_solution_as<AttentionCall, Kernel, AttentionRules, read_launch>,
    .suites = kSuites,
    .guide = guide,
    .vendor_version = vendor::cudnn_version};

}  // namespace tilehound::attention
