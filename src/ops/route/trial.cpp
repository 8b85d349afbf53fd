#include "ops/route/trial.hpp"

#include "ops/moe/trial_operands.hpp"
#include "ops/route/kernel.hpp"

namespace tilehound::route {
namespace {

class RouteTrial final : public Trial {
 public:
  RouteTrial(const Shape& shape, Workbench& workbench) : shape_(shape), workbench_(workbench) {
    lay_out(1, Check::kRandom);
  }

  std::string cannot_run(const jit::Cubin& cubin) override try {
    return workbench_.loaded<Kernel>(cubin).description().kind == shape_.kind
               ? ""
               : "it was compiled for other logits";
  } catch (const Error& error) {
    if (error.cause() == Cause::kOutOfMemory) throw;
    return error.what();
  }

  Usage usage(const jit::Cubin& /*cubin*/) override { return Usage::of(0, 1); }

  void fill_operands(int sets) override { lay_out(sets, Check::kRandom).fill(workbench_); }

  TimedCall call(const jit::Cubin& cubin) override {
    return [this, &kernel = workbench_.loaded<Kernel>(cubin)](int set) {
      kernel.launch(calls_.at(set), workbench_.stream());
    };
  }

  std::vector<BaselineChoices> baselines() override { return {}; }

  // Each check's logits are written late, over others that the kernel has already seen.
  std::string check(Check check, const jit::Cubin& cubin) override {
    const Kernel& kernel = workbench_.loaded<Kernel>(cubin);
    const moe::Operands operands = lay_out(2, check);
    std::byte* const start = workbench_.arena(static_cast<double>(operands.bytes()));
    workbench_.poison(start, operands.bytes());
    operands.fill(workbench_);
    const RouteParams& call = calls_[0];
    const u64 words = ceil_div<u64>(call.tokens * call.stride * size_of(shape_.kind.type), 4);
    const auto run = [&](CUfunction function, int blocks, const auto&... arguments) {
      gpu::launch(function, blocks, check::kThreads, workbench_.stream(), arguments...);
    };
    CUfunction copy_words = workbench_.check_kernel("check/moe.cuh", "copy_words");
    check::Findings* findings = workbench_.clear_findings();
    const auto after = [](const void* output, size_t bytes) {
      return check::Span{static_cast<const char*>(output) + bytes, kGuardBytes};
    };
    const auto pairs = static_cast<size_t>(call.tokens) * call.top;
    const check::Spans watched{{after(call.ids, pairs * (call.wide_ids != 0 ? 8 : 4)),
                                after(call.weights, pairs * size_of(call.weight_type))}};
    workbench_.add_checksums(watched, findings->checksums_before);
    kernel.launch(call, workbench_.stream());
    workbench_.enqueue_at_once([&] {
      run(copy_words, ceil_div(workbench_.device().sms, 8), static_cast<const u32*>(calls_[1].logits),
          static_cast<u32*>(const_cast<void*>(call.logits)), words);
      kernel.launch(call, workbench_.stream());
    });
    run(workbench_.check_kernel("check/route.cuh", "compare_choices"), workbench_.device().sms, shape_.kind,
        call, findings);
    workbench_.add_checksums(watched, findings->checksums_after);
    const check::Findings found = workbench_.read_findings();
    if (found.wrong > 0) {
      return formatted(
          "{} choices are wrong: token {}'s number {} has another expert, or the weight {:.6g} instead of "
          "{:.6g}",
          found.wrong, found.index / call.top, found.index % call.top, found.found, found.expected);
    }
    return std::ranges::equal(found.checksums_before, found.checksums_after) ? "" : "wrote past an output";
  }

 private:
  RouteParams params_for(Check check) const {
    const bool options = check == Check::kExact;
    return {.tokens = shape_.tokens,
            .top = shape_.top,
            .top_groups = shape_.top_groups,
            .group_top = options && shape_.kind.experts > shape_.kind.groups ? 2 : 1,
            .renormalise = int{check != Check::kCancellation},
            .scale = options ? 2.5F : 1,
            .wide_ids = int{options},
            .weight_type = check == Check::kCancellation ? shape_.kind.type : Dtype::kF32,
            .stride = shape_.kind.experts + (options ? 3 : 0)};
  }

  moe::Operands lay_out(int sets, Check check) {
    const auto from = [&](std::byte* start) {
      moe::Operands operands(start);
      calls_.assign(sets, params_for(check));
      for (RouteParams& call : calls_) {
        call.logits = operands.normal(1.0 * call.tokens * static_cast<double>(call.stride), shape_.kind.type,
                                      check == Check::kExtremes ? 100 : 2);
        if (check == Check::kExact)
          call.bias = static_cast<float*>(operands.normal(shape_.kind.experts, Dtype::kF32, 0.1F));
        call.ids = operands.reserve(8.0 * call.tokens * call.top);
        call.weights = operands.reserve(4.0 * call.tokens * call.top);
      }
      return operands;
    };
    return from(workbench_.arena(static_cast<double>(from(nullptr).bytes())));
  }

  Shape shape_;
  Workbench& workbench_;
  std::vector<RouteParams> calls_;
};

}  // namespace

std::unique_ptr<Trial> make_trial(const Shape& shape, Workbench& workbench) {
  return std::make_unique<RouteTrial>(shape, workbench);
}

}  // namespace tilehound::route
