#include "ops/decode/trial.hpp"

#include "ops/decode/kernel.hpp"
#include "ops/decode/trial_operands.hpp"

namespace tilehound::decode {
namespace {

constexpr const char* kDecodeChecks = "check/decode.cuh";

// The second layer shows that the first one's results are handed on. A kernel that uses scratch memory over
// again can go wrong only later, so one check has more, unless they would be slow to follow in FP64.
int checked_layers(const Shape& shape, Check check) {
  constexpr double kMostProducts = 6e7;  // In one of the MLP's matrices.
  const DecodeKind& kind = shape.kind;
  const double products = 1.0 * shape.tokens * kind.hidden * kind.intermediate * std::max(kind.top, 1);
  return std::min(shape.layers, check == Check::kRandom && products < kMostProducts ? 5 : 2);
}

Variation variation_of(Check check) {
  constexpr int kOddVocabulary = 2503;
  switch (check) {
    case Check::kExact:
      return {.ragged_up_to = 40};
    case Check::kCancellation:
      return {.options = true, .vocabulary = kOddVocabulary, .ragged_up_to = kMaxContext};
    case Check::kExtremes:
      return {.vocabulary = kOddVocabulary, .ragged_up_to = 300, .extreme = true};
    default:
      return {};
  }
}

std::string name_of_result(int result) {
  if (result < 2) return result == 0 ? "y" : "the logits";
  return formatted("layer {}'s new {}", result / 2 - 1, result % 2 == 0 ? "key" : "value");
}

class DecodeTrial final : public Trial {
 public:
  DecodeTrial(const Shape& shape, Workbench& workbench)
      : shape_(shape), workbench_(workbench), set_bytes_(Operands(shape, {}, nullptr).bytes()) {
    workbench.arena(static_cast<double>(set_bytes_));
  }

  std::string cannot_run(const jit::Cubin& cubin) override try {
    const char* reason =
        decode::cannot_run(workbench_.loaded<Kernel>(cubin).description(), shape_.kind, shape_.tokens);
    return reason == nullptr ? "" : reason;
  } catch (const Error& error) {
    if (error.cause() == Cause::kOutOfMemory) throw;
    return error.what();
  }

  Usage usage(const jit::Cubin& cubin) override {
    return Usage::of(workbench_.loaded<Kernel>(cubin).description().scratch_bytes, 1);
  }

  void fill_operands(int sets) override {
    std::byte* const arena = workbench_.arena(static_cast<double>(set_bytes_) * sets);
    timed_calls_.clear();
    for (int set = 0; set < sets; ++set) {
      const Operands operands(shape_, {}, arena + set * set_bytes_);
      operands.fill(workbench_);
      timed_calls_.emplace_back(operands.call()).scratch = workbench_.workspace();
    }
  }

  TimedCall call(const jit::Cubin& cubin) override {
    return [this, &kernel = workbench_.loaded<Kernel>(cubin)](int set) {
      kernel.launch(timed_calls_.at(set), workbench_.stream());
    };
  }

  std::vector<check::Span> outputs(int set) const override {
    return {{timed_calls_.at(set).y, u64{2} * shape_.tokens * shape_.kind.hidden}};
  }

  std::vector<BaselineChoices> baselines() override { return {}; }

  std::string check(Check check, const jit::Cubin& cubin) override {
    const Kernel& kernel = workbench_.loaded<Kernel>(cubin);
    Variation variation = variation_of(check);
    variation.checked = true;
    Shape shape = shape_;
    shape.layers = checked_layers(shape, check);
    const check::DecodeResults results{shape.kind, shape.layers, variation.vocabulary};
    const size_t bytes = Operands(shape, variation, nullptr).bytes();
    std::byte* const set = workbench_.arena(static_cast<double>(bytes) +
                                            2.0 * sizeof(double) * shape.tokens * results.doubles());
    const Operands operands(shape, variation, set);
    check::DecodeCase test{results, reinterpret_cast<double*>(set + bytes), operands.dense_call()};
    DecodeParams call = operands.call();
    call.scratch = test.call.scratch = workbench_.workspace();
    const size_t scratch_bytes = kernel.description().scratch_bytes;

    workbench_.poison(workbench_.workspace() - kGuardBytes, scratch_bytes + 2 * kGuardBytes);
    if (check == Check::kNewValues) {
      // This gives the kernel something to remember.
      operands.fill(workbench_);
      kernel.launch(call, workbench_.stream());
    }
    workbench_.poison(set, bytes);
    operands.fill(workbench_);
    run("hide_keys", shape.layers * shape.tokens, check::kThreads, test);

    check::Findings* findings = workbench_.clear_findings();
    const check::Spans spans{{{set, bytes},
                              {workbench_.workspace() - kGuardBytes, kGuardBytes},
                              {workbench_.workspace() + scratch_bytes, kGuardBytes}}};
    workbench_.add_checksums(spans, findings->checksums_before);
    kernel.launch(call, workbench_.stream());
    run("compute_references", 2 * shape.tokens * check::kReferenceBlocks, check::kReferenceThreads, test);
    if (shape.kind.is_routed()) run("compare_choices", shape.tokens * shape.layers, 32, test, findings);
    run("compare_results", shape.tokens * results.count(), 32, test, findings);
    workbench_.add_checksums(spans, findings->checksums_after);
    return describe(workbench_.read_findings(), results);
  }

 private:
  void run(const char* name, int blocks, int threads, const auto&... arguments) const {
    gpu::launch(workbench_.check_kernel(kDecodeChecks, name), blocks, threads, workbench_.stream(),
                arguments...);
  }

  static std::string describe(const check::Findings& found, const check::DecodeResults& results) {
    if (found.wrong > 0) {
      const int block = static_cast<int>(found.index >> 48);
      if (block == check::kWrongChoice) return "a token's experts are not its best, or one is there twice";
      return formatted(
          "{} elements are wrong: in {} of token {}, one is {:.6g} instead of {:.6g}, where {:.3g} off is "
          "allowed",
          found.wrong, name_of_result(block % results.count()), block / results.count(), found.found,
          found.expected, found.tolerance);
    }
    if (found.checksums_before[0] != found.checksums_after[0])
      return "wrote into an input, another slot of the cache, or past an output";
    return std::ranges::equal(found.checksums_before, found.checksums_after)
               ? ""
               : "wrote outside its scratch memory";
  }

  Shape shape_;
  Workbench& workbench_;
  size_t set_bytes_;
  std::vector<DecodeParams> timed_calls_;
};

}  // namespace

std::unique_ptr<Trial> make_trial(const Shape& shape, Workbench& workbench) {
  return std::make_unique<DecodeTrial>(shape, workbench);
}

const char* check_file() { return kDecodeChecks; }

}  // namespace tilehound::decode
