#include "ops/attention/trial.hpp"

#include "base/error.hpp"
#include "ops/attention/cudnn.hpp"
#include "ops/attention/problem.hpp"
#include "ops/attention/trial_checks.hpp"

namespace tilehound::attention {
namespace {

static_assert(kMaxScratchBytes <= kWorkspaceBytes);

// Sequences of full length that lie end to end are an ordinary batch.
vendor::HeadStrides vendor_strides(const Shape& shape, const HeadStrides& strides, int64_t tokens) {
  return {shape.variable_lengths ? tokens * strides.token : strides.batch, strides.head, strides.token};
}

// Nothing if cuDNN's graph cannot say it. Key ranges are timed whole.
std::optional<vendor::Attention> vendor_attention(const Shape& shape) {
  if (!AttentionProblem(shape).has_baseline()) return std::nullopt;
  const AttentionMask& mask = shape.mask;
  const int64_t shift = mask.bottom_right ? shape.keys - shape.queries : 0;
  const bool windowed = mask.before < kMaxLength;
  // A single query at the bottom right has no later key, so its causal mask is not spelled out.
  const bool causal = mask.after == 0 || (windowed && shift + 1 >= shape.keys);
  if (!causal && (windowed || mask.after < kMaxLength)) return std::nullopt;

  const AttentionParams call = dense_call(shape);
  const vendor::Causal alignment =
      mask.bottom_right ? vendor::Causal::kBottomRight : vendor::Causal::kTopLeft;
  return vendor::Attention{.bf16 = shape.kind.type == Dtype::kBf16,
                           .batch = shape.batch,
                           .heads = shape.heads,
                           .kv_heads = shape.kv_heads,
                           .queries = shape.queries,
                           .keys = shape.keys,
                           .head_size = shape.kind.head_size,
                           .scale = call.scale,
                           .causal = causal ? alignment : vendor::Causal::kNo,
                           .window = windowed ? mask.before + 1 : 0,
                           .q = vendor_strides(shape, call.q_strides, shape.queries),
                           .k = vendor_strides(shape, call.k_strides, shape.keys),
                           .v = vendor_strides(shape, call.v_strides, shape.keys),
                           .o = vendor_strides(shape, call.o_strides, shape.queries)};
}

// Runs `attempt`, and swallows the news that the library is missing or cannot do it.
void if_available(const std::function<void()>& attempt) {
  try {
    attempt();
  } catch (const Error& error) {
    if (error.cause() != Cause::kUnavailable) throw;
  }
}

class AttentionTrial final : public TensorTrial {
 public:
  AttentionTrial(const Shape& shape, Workbench& workbench)
      : shape_(shape), workbench_(workbench), checker_(shape, workbench) {}

  std::string cannot_run(const jit::Cubin& cubin) override {
    try {
      read_launch(cubin);  // The workbench may hold this cubin as another operation's kernel.
      const AttentionLaunch& launch = workbench_.loaded<Kernel>(cubin).description();
      const char* reason = attention::cannot_run(launch, shape_.kind, checker_.timed_call(0));
      return reason == nullptr ? "" : reason;
    } catch (const Error& error) {
      if (error.cause() == Cause::kOutOfMemory) throw;
      return error.what();
    }
  }

  Usage usage(const jit::Cubin& cubin) override {
    const size_t scratch = workbench_.loaded<Kernel>(cubin).scratch_bytes(checker_.timed_call(0));
    return Usage::of(scratch, scratch > 0 ? 2 : 1);  // A second kernel joins what goes through scratch.
  }

  void fill_operands(int sets) override { checker_.fill_operands(sets); }

  TimedCall call(const jit::Cubin& cubin) override {
    return [this, &kernel = workbench_.loaded<Kernel>(cubin)](int set) {
      kernel.launch(checker_.timed_call(set), workbench_.stream());
    };
  }

  std::vector<check::Span> outputs(int set) const override {
    const AttentionParams call = checker_.timed_call(set);
    return {{call.o, u64{2} * call.batch * call.heads * call.queries * shape_.kind.head_size}};
  }

  std::vector<BaselineChoices> baselines() override {
    std::vector<vendor::AttentionPlan> plans;
    if (const std::optional<vendor::Attention> attention = vendor_attention(shape_)) {
      if_available([&] { plans = vendor::Cudnn(workbench_.stream()).plans(*attention, kWorkspaceBytes); });
    }
    BaselineChoices cudnn{.name = "cudnn"};
    for (const vendor::AttentionPlan& plan : plans) {
      const TimedCall choice = [this, plan](int set) {
        const AttentionParams call = checker_.timed_call(set);
        plan.attend({call.q, call.k, call.v, call.o}, {workbench_.workspace(), kWorkspaceBytes});
      };
      if_available([&] {
        choice(0);
        cudnn.choices.push_back({choice, ""});
      });
    }
    return cudnn.choices.empty() ? std::vector<BaselineChoices>{} : std::vector{cudnn};
  }

  std::string check(Check check, const jit::Cubin& cubin) override {
    return checker_.run(check, workbench_.loaded<Kernel>(cubin));
  }

  TensorViews tensors(int set) const override { return tensors_of(checker_.timed_call(set)); }

  std::string check(Check check, const TensorCall& call) override {
    // The other checks need a scale of their own.
    if (check != Check::kRandom && check != Check::kNewValues) return "";
    return checker_.run_plain(check, [&](const AttentionParams& params) { call(tensors_of(params)); });
  }

 private:
  TensorViews tensors_of(const AttentionParams& call) const {
    const auto view = [&](const void* data, int heads, int tokens, const HeadStrides& strides) {
      return TensorView{gpu::address(data),
                        {call.batch, heads, tokens, shape_.kind.head_size},
                        {strides.batch, strides.head, strides.token, 1}};
    };
    return {view(call.q, call.heads, call.queries, call.q_strides),
            view(call.k, call.kv_heads, call.keys, call.k_strides),
            view(call.v, call.kv_heads, call.keys, call.v_strides),
            view(call.o, call.heads, call.queries, call.o_strides)};
  }

  Shape shape_;
  Workbench& workbench_;
  Checker checker_;
};

}  // namespace

std::unique_ptr<Trial> make_trial(const Shape& shape, Workbench& workbench) {
  return std::make_unique<AttentionTrial>(shape, workbench);
}

}  // namespace tilehound::attention
