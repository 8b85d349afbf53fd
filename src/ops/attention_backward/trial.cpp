#include "ops/attention_backward/trial.hpp"

#include "check/attention_backward.h"
#include "jit/compiler.hpp"
#include "ops/attention/kernel.hpp"
#include "ops/attention/problem.hpp"
#include "ops/attention_backward/kernel.hpp"
#include "ops/workbench.hpp"

namespace tilehound::attention_backward {
namespace {

using attention::Shape;

constexpr const char* kBackwardChecks = "check/attention_backward.cuh";

// How a check's operands differ from the timed ones.
struct Variation {
  bool ragged = false;  // Keys that no query sees are then NaN.
  bool by_token = false;
  float scale = 1;       // Times the usual one.
  float logit_mean = 0;  // Q has this mean, and K its opposite.
  float value_mean = 0;
};

Variation variation_of(Check check) {
  switch (check) {
    case Check::kExact:  // A query's weight is nearly all on one key, so its dQ is nearly 0.
      return {.ragged = true, .scale = 40};
    case Check::kCancellation:  // dP and delta are large and alike.
      return {.ragged = true, .by_token = true, .value_mean = 16};
    case Check::kExtremes:  // A key of zeros, as past the end of a tile, would have an infinite weight.
      return {.ragged = true, .logit_mean = 6};
    default:
      return {};
  }
}

// One set of operands, with a guard band before each: the inputs, and then dQ, dK and dV.
class Operands {
 public:
  Operands(const Shape& shape, const Variation& variation, std::byte* memory)
      : test{shape.kind, {.forward = attention::dense_call(shape)}, 0, variation.ragged},
        query_elements(shape.batch * shape.heads * shape.queries * shape.kind.head_size),
        key_elements(shape.batch * shape.kv_heads * shape.keys * shape.kind.head_size),
        memory_(memory) {
    BackwardParams& params = test.call;
    AttentionParams& call = params.forward;
    call.scale *= variation.scale;
    if (shape.variable_lengths) call.lse_strides.batch = 0;
    params.dq_strides = params.d_o_strides = call.q_strides;
    params.dk_strides = params.dv_strides = call.k_strides;
    if (variation.by_token) {
      const i64 size = shape.kind.head_size;
      call.q_strides = params.dq_strides = {call.q_strides.batch, size, shape.heads * size};
      call.v_strides = params.dk_strides = {call.k_strides.batch, size, shape.kv_heads * size};
    }
    for (const void** tensor : {&call.q, &params.d_o}) take(*tensor, 2 * query_elements);
    for (const void** tensor : {&call.k, &call.v}) take(*tensor, 2 * key_elements);
    take(call.o, 2 * query_elements);
    take(call.lse, 4 * query_elements / shape.kind.head_size);
    if (shape.variable_lengths) {
      for (const int** starts : {&call.query_starts, &call.key_starts}) take(*starts, 4 * (shape.batch + 1));
    }
    if (shape.features.key_ranges) take(call.key_ranges, 8 * shape.batch);
    take(params.dq, 2 * query_elements);
    for (void** tensor : {&params.dk, &params.dv}) take(*tensor, 2 * key_elements);
  }

  size_t bytes() const { return used_ + kGuardBytes; }

  check::BackwardCase test;
  u64 query_elements;
  u64 key_elements;

 private:
  template <class T>
  void take(T*& pointer, size_t size) {
    pointer = reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(memory_) + used_ + kGuardBytes);
    used_ += kGuardBytes + ceil_div<size_t>(size, 1024) * 1024;
  }

  std::byte* memory_;
  size_t used_ = 0;
};

// All gradients in fp32, with their tokens and their heads padded to whole tiles.
double most_scratch_bytes(const Shape& shape) {
  const auto rows = [&](int64_t heads, int64_t tokens) {
    return static_cast<double>(shape.batch * heads) * static_cast<double>(tokens + 256);
  };
  const double padded = rows(shape.heads, shape.queries) + 2 * rows(shape.kv_heads, shape.keys);
  return 1024 * std::ceil(padded * 4 * (ceil_div(shape.kind.head_size, 64) * 64 + 68) / 1024);
}

// The arena holds scratch memory between guard bands, and then the sets of operands.
class BackwardTrial final : public Trial {
 public:
  BackwardTrial(const Shape& shape, Workbench& workbench) : shape_(shape), workbench_(workbench) {
    // Once the arena has taken this size, every count is small enough to be an integer.
    workbench.arena(2 * most_scratch_bytes(shape));
    scratch_bytes_ = static_cast<size_t>(most_scratch_bytes(shape));
    set_bytes_ = Operands(shape, {}, nullptr).bytes();
    reserve(1);
    const attention::AttentionProblem forward(shape);
    forward_ = jit::compile(forward.program(workbench.device(), forward.general_config(workbench.device())));
  }

  std::string cannot_run(const jit::Cubin& cubin) override try {
    read_launch(cubin);  // The workbench may hold this cubin as another operation's kernel.
    const Kernel& kernel = workbench_.loaded<Kernel>(cubin);
    const BackwardParams call = operands(0).test.call;
    if (const char* reason = attention_backward::cannot_run(kernel.description(), shape_.kind, call.forward))
      return reason;
    return kernel.scratch_bytes(call) > scratch_bytes_ ? "it needs more scratch memory than fp32 gradients"
                                                       : "";
  } catch (const Error& error) {
    if (error.cause() == Cause::kOutOfMemory) throw;
    return error.what();
  }

  Usage usage(const jit::Cubin& cubin) override {
    return Usage::of(workbench_.loaded<Kernel>(cubin).scratch_bytes(operands(0).test.call), 2);
  }

  void fill_operands(int sets) override {
    reserve(sets);
    for (int set = 0; set < sets; ++set) fill(set, {});
  }

  TimedCall call(const jit::Cubin& cubin) override {
    return [this, &kernel = workbench_.loaded<Kernel>(cubin)](int set) { launch(kernel, operands(set)); };
  }

  std::vector<check::Span> outputs(int set) const override {
    const Operands own = operands(set);
    const BackwardParams& call = own.test.call;
    return {
        {call.dq, 2 * own.query_elements}, {call.dk, 2 * own.key_elements}, {call.dv, 2 * own.key_elements}};
  }

  std::vector<BaselineChoices> baselines() override { return {}; }

  std::string check(Check check, const jit::Cubin& cubin) override {
    const Kernel& kernel = workbench_.loaded<Kernel>(cubin);
    reserve(1);
    workbench_.poison(arena_, 2 * kGuardBytes + scratch_bytes_ + set_bytes_);
    if (check == Check::kNewValues)
      launch(kernel, fill(0, {}));  // This gives the kernel something to remember.
    const Operands set = fill(0, variation_of(check));
    if (std::string fault = run_watched(kernel, set); !fault.empty()) return fault;

    const BackwardParams& params = set.test.call;
    const check::Spans gradients{{{params.dq, 2 * set.query_elements},
                                  {params.dk, 2 * set.key_elements},
                                  {params.dv, 2 * set.key_elements}}};
    check::Findings* findings = workbench_.clear_findings();
    workbench_.add_checksums(gradients, findings->checksums_before);
    launch(kernel, set);
    workbench_.add_checksums(gradients, findings->checksums_after);
    const check::Findings found = workbench_.read_findings();
    return std::ranges::equal(found.checksums_before, found.checksums_after)
               ? ""
               : "a second call gave other bits";
  }

 private:
  void reserve(int sets) {
    arena_ = workbench_.arena(static_cast<double>(2 * kGuardBytes + scratch_bytes_ + sets * set_bytes_));
  }

  std::byte* memory_of(int set) const { return arena_ + 2 * kGuardBytes + scratch_bytes_ + set * set_bytes_; }
  Operands operands(int set, const Variation& variation = {}) const {
    return {shape_, variation, memory_of(set)};
  }

  void launch(const Kernel& kernel, const Operands& set) const {
    kernel.launch(set.test.call, arena_ + kGuardBytes, workbench_.stream());
  }

  void run(const char* name, int64_t blocks, int threads, const auto&... arguments) const {
    gpu::launch(workbench_.check_kernel(kBackwardChecks, name), blocks, threads, workbench_.stream(),
                arguments...);
  }

  // O and the log-sum-exp come from the forward pass.
  Operands fill(int number, const Variation& variation) const {
    Operands set = operands(number, variation);
    set.test.seed = workbench_.next_seed();
    const AttentionParams& call = set.test.call.forward;
    const auto normal = [&](const void* tensor, u64 elements, float mean) {
      workbench_.fill_normal({.first = const_cast<void*>(tensor),
                              .elements = elements,
                              .type = shape_.kind.type,
                              .seed = workbench_.next_seed(),
                              .mean = mean});
    };
    normal(call.q, set.query_elements, variation.logit_mean);
    normal(call.k, set.key_elements, -variation.logit_mean);
    normal(call.v, set.key_elements, variation.value_mean);
    normal(set.test.call.d_o, set.query_elements, 0);
    run("write_lengths", 1, 1, set.test);
    if (variation.ragged) run("hide_unseen_keys", shape_.batch * shape_.kv_heads, check::kThreads, set.test);
    workbench_.loaded<attention::Kernel>(*forward_).launch(call, workbench_.stream());
    return set;
  }

  void compare(const Operands& set, check::Findings* findings) const {
    const BackwardParams& params = set.test.call;
    const AttentionParams& call = params.forward;
    // All of a small problem's rows are likely to be among them.
    const int64_t pairs = std::max(shape_.keys, shape_.queries * shape_.heads / shape_.kv_heads);
    run("compare_rows", std::clamp<int64_t>((1 << 21) / pairs, 256, 4096), check::kThreads, set.test,
        findings);
    const auto scan = [&](u64 gradient, const void* tensor, u64 elements, const int* starts,
                          i64 token_stride) {
      const int* spare = starts == nullptr ? nullptr : starts + call.batch;
      run("scan_gradient", workbench_.blocks_for(static_cast<double>(elements)), check::kThreads,
          shape_.kind.type, tensor, elements, spare, token_stride, gradient, findings);
    };
    scan(0, params.dq, set.query_elements, call.query_starts, params.dq_strides.token);
    scan(1, params.dk, set.key_elements, call.key_starts, params.dk_strides.token);
    scan(2, params.dv, set.key_elements, call.key_starts, params.dv_strides.token);
  }

  std::string run_watched(const Kernel& kernel, const Operands& set) const {
    const BackwardParams& params = set.test.call;
    const auto after = [](const void* tensor, size_t bytes) {
      return check::Span{static_cast<const std::byte*>(tensor) + bytes, kGuardBytes};
    };
    const check::Spans spans{
        {{memory_of(0), static_cast<u64>(static_cast<std::byte*>(params.dq) - memory_of(0))},
         after(params.dq, 2 * set.query_elements),
         after(params.dk, 2 * set.key_elements),
         after(params.dv, 2 * set.key_elements),
         after(arena_, 0),
         after(arena_, kGuardBytes + kernel.scratch_bytes(params))}};
    constexpr std::array kPlaces{
        "into an input",      "past the end of dQ",        "past the end of dK",
        "past the end of dV", "before its scratch memory", "past its scratch memory"};
    check::Findings* findings = workbench_.clear_findings();
    workbench_.add_checksums(spans, findings->checksums_before);
    launch(kernel, set);
    workbench_.add_checksums(spans, findings->checksums_after);
    compare(set, findings);

    const check::Findings found = workbench_.read_findings();
    if (found.wrong > 0) {
      const u64 offset = found.index % (u64{1} << check::kGradientBit);
      return formatted(
          "{} elements are wrong: element {} of row {} of d{} is {:.6g} instead of {:.6g}, where {:.3g} off "
          "is "
          "allowed",
          found.wrong, offset % shape_.kind.head_size, offset / shape_.kind.head_size,
          "QKV"[found.index >> check::kGradientBit], found.found, found.expected, found.tolerance);
    }
    for (size_t i = 0; i < kPlaces.size(); ++i) {
      if (found.checksums_before[i] != found.checksums_after[i]) return formatted("wrote {}", kPlaces[i]);
    }
    return "";
  }

  Shape shape_;
  Workbench& workbench_;
  size_t scratch_bytes_ = 0;
  size_t set_bytes_ = 0;
  std::byte* arena_ = nullptr;
  jit::CubinPtr forward_;
};

}  // namespace

std::unique_ptr<Trial> make_trial(const Shape& shape, Workbench& workbench) {
  return std::make_unique<BackwardTrial>(shape, workbench);
}

}  // namespace tilehound::attention_backward
