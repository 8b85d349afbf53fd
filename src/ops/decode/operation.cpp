#include "ops/decode/operation.hpp"

#include "ops/decode/call.hpp"
#include "ops/decode/guide.hpp"
#include "ops/decode/kernel.hpp"

namespace tilehound::decode {
namespace {

const DecodeCall& as_decode(const Call& call) { return static_cast<const DecodeCall&>(call); }

class DecodeLauncher final : public Launcher {
 public:
  DecodeLauncher(const jit::Cubin& cubin, const gpu::Device& device) : kernel_(cubin, device) {}

  size_t scratch_bytes(const Call& /*call*/) const override { return kernel_.description().scratch_bytes; }

  void launch(const Call& call, const Pointers& at, void* scratch, CUstream stream,
              int /*sm_limit*/) const override {
    kernel_.launch(as_decode(call).params_at(at, scratch), stream);
  }

 private:
  Kernel kernel_;
};

class DecodeSolution final : public Solution {
 public:
  explicit DecodeSolution(jit::CubinPtr cubin) : cubin_(std::move(cubin)), launch_(read_launch(*cubin_)) {}

  bool can_run(const Call& call, const Demands& /*demands*/, const gpu::Device& device) const override {
    const Shape& shape = as_decode(call).problem().shape();
    return cannot_run(launch_, shape.kind, shape.tokens) == nullptr && launch_.least_blocks <= device.sms &&
           (launch_.tokens > kFewTokens) == (shape.tokens > kFewTokens);
  }

  std::unique_ptr<Launcher> load(const gpu::Device& device) const override {
    return std::make_unique<DecodeLauncher>(*cubin_, device);
  }

 private:
  jit::CubinPtr cubin_;
  DecodeLaunch launch_;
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
                             {"top"}};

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
    .read_call = [](const void* args) -> std::unique_ptr<Call> {
      return std::make_unique<DecodeCall>(static_cast<const tilehound_decode_args*>(args), Purpose::kLaunch);
    },
    .read_solution = [](const jit::CubinPtr& cubin, std::string_view /*config*/)
        -> std::unique_ptr<Solution> { return std::make_unique<DecodeSolution>(cubin); },
    .suites = kSuites,
    .guide = guide};

}  // namespace tilehound::decode
