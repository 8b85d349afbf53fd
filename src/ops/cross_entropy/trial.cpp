#include "ops/cross_entropy/trial.hpp"

#include "ops/cross_entropy/kernel.hpp"
#include "ops/workbench.hpp"

namespace tilehound::cross_entropy {
namespace {

constexpr const char* kLossChecks = "check/cross_entropy.cuh";

// A set of operands has the labels, weights, logits, gradients and losses, each between guard bands.
class CrossEntropyTrial final : public Trial {
 public:
  CrossEntropyTrial(const Shape& shape, Workbench& workbench)
      : shape_(shape),
        workbench_(workbench),
        stride_(ceil_div<size_t>(shape.classes, 8) * 8),
        matrix_bytes_(2 * stride_ * shape.rows),
        column_bytes_(ceil_div<size_t>(shape.rows, 2) * 16),
        set_bytes_(2 * matrix_bytes_ + 3 * column_bytes_ + 6 * kGuardBytes) {
    reserve(1);
  }

  std::string cannot_run(const jit::Cubin& cubin) override try {
    if (read_launch(cubin).type != shape_.type) return "it was compiled for another type";
    workbench_.loaded<Kernel>(cubin);
    return "";
  } catch (const Error& error) {
    if (error.cause() == Cause::kOutOfMemory) throw;
    return error.what();
  }

  Usage usage(const jit::Cubin& /*cubin*/) override { return Usage::of(0, 1); }

  void fill_operands(int sets) override {
    reserve(sets);
    for (int set = 0; set < sets; ++set) fill(operands(set), {}, false);
  }

  TimedCall call(const jit::Cubin& cubin) override {
    return [this, &kernel = workbench_.loaded<Kernel>(cubin)](int set) {
      kernel.launch(operands(set), workbench_.stream());
    };
  }

  std::vector<BaselineChoices> baselines() override { return {}; }

  std::string check(Check check, const jit::Cubin& cubin) override {
    const Kernel& kernel = workbench_.loaded<Kernel>(cubin);
    reserve(1);
    workbench_.poison(arena_, set_bytes_);
    CrossEntropyParams call = operands(0);
    if (check == Check::kNewValues) {  // This gives the kernel something to remember.
      fill(call, {}, false);
      kernel.launch(call, workbench_.stream());
    }
    // The exponentials of extreme logits overflow, and those of the others all vanish.
    const bool extreme = check == Check::kExtremes;
    const Spread spread = extreme                         ? Spread{0, 3000}
                          : check == Check::kCancellation ? Spread{-200, 4}
                                                          : Spread{};
    const u32 seed = fill(call, spread, true);
    const void* const logits = call.logits;
    if (extreme) call.weights = nullptr;
    if (check == Check::kExact) call.gradients = nullptr;
    if (check == Check::kRandom) {  // In place.
      fill_logits(call.gradients, spread, seed);
      call.logits = call.gradients;
    }

    const std::byte* const gradients = static_cast<const std::byte*>(operands(0).gradients);
    const check::Spans spans{{{arena_, static_cast<u64>(gradients - arena_)},
                              {gradients + matrix_bytes_, kGuardBytes},
                              {call.losses + call.rows, kGuardBytes}}};
    check::Findings* findings = workbench_.clear_findings();
    workbench_.add_checksums(spans, findings->checksums_before);
    kernel.launch(call, workbench_.stream());
    workbench_.add_checksums(spans, findings->checksums_after);
    gpu::launch(workbench_.check_kernel(kLossChecks, "compare_losses"), shape_.rows, check::kThreads,
                workbench_.stream(), call, shape_.type, logits, findings);
    return describe(workbench_.read_findings());
  }

 private:
  struct Spread {
    float mean = 0;
    float deviation = 2;
  };

  void reserve(int sets) { arena_ = workbench_.arena(static_cast<double>(set_bytes_) * sets); }

  CrossEntropyParams operands(int set) const {
    std::byte* next = arena_ + set * set_bytes_;
    const auto take = [&](size_t bytes) -> void* {
      return std::exchange(next, next + kGuardBytes + bytes) + kGuardBytes;
    };
    CrossEntropyParams call{.rows = shape_.rows,
                            .classes = shape_.classes,
                            .stride = static_cast<i64>(stride_),
                            .ignored = -100,
                            .scale = 3};
    call.labels = static_cast<i64*>(take(column_bytes_));
    call.weights = static_cast<float*>(take(column_bytes_));
    call.logits = take(matrix_bytes_);
    call.gradients = take(matrix_bytes_);
    call.losses = static_cast<float*>(take(column_bytes_));
    return call;
  }

  void fill_logits(const void* logits, Spread spread, u32 seed) const {
    workbench_.fill_normal({.first = const_cast<void*>(logits),
                            .elements = matrix_bytes_ / 2,
                            .type = shape_.type,
                            .seed = seed,
                            .mean = spread.mean,
                            .deviation = spread.deviation});
  }

  // Returns the logits' seed.
  u32 fill(const CrossEntropyParams& call, Spread spread, bool varied) const {
    const u32 seed = workbench_.next_seed();
    fill_logits(call.logits, spread, seed);
    gpu::launch(workbench_.check_kernel(kLossChecks, "write_labels"), workbench_.blocks_for(shape_.rows),
                check::kThreads, workbench_.stream(), call, workbench_.next_seed(), varied);
    return seed;
  }

  std::string describe(const check::Findings& found) const {
    if (found.wrong == 0) {
      return std::ranges::equal(found.checksums_before, found.checksums_after)
                 ? ""
                 : "wrote into an input, or past an output";
    }
    const u64 index = found.index << 1 >> 1;
    const std::string place = index == found.index ? formatted("the gradient of row {}, class {},",
                                                               index / stride_, index % stride_)
                                                   : formatted("the loss of row {}", index);
    return formatted("{} elements are wrong: {} is {:.6g} instead of {:.6g}, where {:.3g} off is allowed",
                     found.wrong, place, found.found, found.expected, found.tolerance);
  }

  Shape shape_;
  Workbench& workbench_;
  size_t stride_;
  size_t matrix_bytes_;
  size_t column_bytes_;
  size_t set_bytes_;
  std::byte* arena_ = nullptr;
};

}  // namespace

std::unique_ptr<Trial> make_trial(const Shape& shape, Workbench& workbench) {
  return std::make_unique<CrossEntropyTrial>(shape, workbench);
}

}  // namespace tilehound::cross_entropy
