#include "ops/moe/trial_checks.hpp"

#include "check/moe.h"
#include "ops/moe/timed_routing.hpp"
#include "ops/moe/trial.hpp"
#include "ops/moe/trial_operands.hpp"

namespace tilehound::moe {
namespace {

constexpr const char* kMoeChecks = "check/moe.cuh";

Layer layer_for(Check check, const Shape& shape) {
  Layer layer = dense_layer(shape);
  MoeParams& params = layer.params;
  if (check == Check::kCancellation) params.weight_type = shape.kind.type;
  if (check != Check::kExact) return layer;
  params.wide_ids = 1;
  params.x_pitch += 48;
  params.limit = 1.5F;
  params.up_offset = 1;
  if (shape.kind.activation == MoeActivation::kSwiglu) params.gate_scale = 1.702F;
  return layer;
}

std::vector<int64_t> ids_for(Check check, const Shape& shape, u32 seed) {
  const std::vector<int> timed = timed_ids(shape);
  std::vector<int64_t> ids(timed.begin(), timed.end());
  const int64_t strangers[] = {-1, shape.experts, -7, int64_t{1} << 32};
  for (size_t pair = 0; pair < ids.size() && check != Check::kRandom; ++pair) {
    const u32 random = check::hash(seed, pair);
    const int expert = static_cast<int>(random / 16 % shape.experts);
    const bool skips = pair > 0 && random % 4 == 0;
    if (check == Check::kExact) {
      ids[pair] = skips || pair / shape.top == 2 ? strangers[random / 4 % 4] : expert;
    } else if (check == Check::kCancellation) {
      ids[pair] = shape.experts - 1;
    } else if (check == Check::kExtremes) {
      ids[pair] = skips ? -1 : expert / 3 * 3;
    } else {
      ids[pair] = expert;
    }
  }
  return ids;
}

// The inputs, and then y, scratch memory and the references.
struct Setting {
  Operands operands;
  Layer layer;
  check::MoeCase test;
  void* kept_ids = nullptr;
  void* scratch = nullptr;
  check::Spans watched;
  size_t poisoned_bytes = 0;

  Setting(Check check, const Shape& shape, size_t scratch_size, std::byte* start)
      : operands(start), layer(layer_for(check, shape)) {
    operands.add_weights(layer, check == Check::kExact);
    const size_t weight_bytes = operands.bytes();
    operands.add_tokens(layer);
    test.patterns = operands.normal(1.0 * check::kMoePatterns * shape.hidden, shape.kind.type,
                                    check == Check::kExtremes ? 8 : 1);
    test.is_chosen = static_cast<int*>(operands.reserve(4.0 * shape.experts));
    kept_ids = operands.reserve(4.0 * shape.pairs());
    const auto at = [&](const void* pointer, size_t offset) {
      return reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(pointer) + offset);
    };
    watched.span[0] = {start, weight_bytes};
    watched.span[1] = {at(start, weight_bytes), operands.bytes() - weight_bytes};
    const size_t y_bytes = size_t{2} * shape.tokens * shape.hidden;
    layer.params.y = operands.reserve(static_cast<double>(y_bytes + kGuardBytes));
    scratch = operands.reserve(static_cast<double>(scratch_size));
    watched.span[2] = {at(layer.params.y, y_bytes), kGuardBytes};
    watched.span[3] = {at(scratch, -kGuardBytes), kGuardBytes};
    watched.span[4] = {at(scratch, scratch_size), kGuardBytes};
    poisoned_bytes = operands.bytes();

    const auto references = [&](int experts, int width) {
      return static_cast<double*>(operands.reserve(8.0 * experts * check::kMoeReferences * width));
    };
    const auto product = [&](const Experts& experts, int n, int k, int inputs) {
      return check::MoeReference{experts.data,
                                 experts.scales,
                                 experts.bias,
                                 n,
                                 k,
                                 references(inputs, k),
                                 references(shape.experts, n)};
    };
    test.kind = shape.kind;
    test.call = layer.params;
    test.up = product(layer.gate_up, shape.up_outputs(), shape.hidden, 1);
    test.down = product(layer.down, shape.hidden, shape.intermediate, shape.experts);
  }
};

class Checker {
 public:
  Checker(Check check, const Shape& shape, size_t scratch_size, Workbench& workbench)
      : check_(check),
        shape_(shape),
        workbench_(workbench),
        start_(workbench.arena(
            static_cast<double>(Setting(check, shape, scratch_size, nullptr).operands.bytes()))),
        setting_(check, shape, scratch_size, start_) {}

  std::string run(const Kernel& kernel) {
    const auto launch = [&] { kernel.launch(setting_.layer, setting_.scratch, workbench_.stream()); };
    workbench_.poison(start_, setting_.poisoned_bytes);
    if (check_ == Check::kNewValues) {
      // This gives the kernels something to remember.
      fill();
      launch();
    }
    fill();
    for (const int second : {0, 1}) {
      start("prepare_input", setting_.test, second);
      start("multiply_references", setting_.test, second);
    }
    check::Findings* findings = workbench_.clear_findings();
    workbench_.add_checksums(setting_.watched, findings->checksums_before);
    if (check_ == Check::kLateWriter) {
      launch_after_late_writers(launch, findings);
    } else {
      launch();
    }
    start("compare_tokens", setting_.test, findings);
    workbench_.add_checksums(setting_.watched, findings->checksums_after);
    return describe(workbench_.read_findings());
  }

 private:
  void start(const char* name, const auto&... arguments) const {
    start_on(2 * workbench_.device().sms, name, arguments...);
  }

  // It leaves most SMs empty, since one that it is on has too little shared memory for its dependents.
  void start_late(const char* name, const auto&... arguments) const {
    start_on(ceil_div(workbench_.device().sms, 8), name, arguments...);
  }

  void start_on(int blocks, const char* name, const auto&... arguments) const {
    gpu::launch(workbench_.check_kernel(kMoeChecks, name), blocks, check::kThreads, workbench_.stream(),
                arguments...);
  }

  void fill() {
    check::MoeCase& test = setting_.test;
    setting_.operands.fill(workbench_);
    test.seed = workbench_.next_seed();
    const std::vector<int64_t> ids = ids_for(check_, shape_, workbench_.next_seed());
    const std::vector<int> narrow(ids.begin(), ids.end());
    std::vector<int> is_chosen(shape_.experts);
    for (const int64_t id : ids) {
      if (id >= 0 && id < shape_.experts) is_chosen[id] = 1;
    }
    upload(test.call.ids,
           test.call.wide_ids != 0 ? std::as_bytes(std::span(ids)) : std::as_bytes(std::span(narrow)),
           workbench_);
    upload(setting_.kept_ids, std::as_bytes(std::span(narrow)), workbench_);
    upload(test.is_chosen, std::as_bytes(std::span(is_chosen)), workbench_);
    if (check_ == Check::kExtremes) spoil_what_does_not_count(narrow, is_chosen);
    start("copy_patterns", test, 0);
  }

  void spoil_what_does_not_count(const std::vector<int>& ids, const std::vector<int>& is_chosen) {
    check::MoeCase& test = setting_.test;
    test.nan_token = shape_.tokens > 1 ? shape_.tokens / 2 : -1;
    std::vector<float> weights;
    for (const int id : ids) {
      const int pair = static_cast<int>(weights.size());
      const bool counts = id >= 0 && pair / shape_.top != test.nan_token;
      weights.push_back(counts ? static_cast<float>(pair % 5) - 1.5F
                               : std::numeric_limits<float>::quiet_NaN());
    }
    upload(test.call.weights, std::as_bytes(std::span(weights)), workbench_);
    for (int expert = 0; expert < shape_.experts; ++expert) {
      for (const Experts* experts : {&setting_.layer.gate_up, &setting_.layer.down}) {
        auto* first = static_cast<std::byte*>(const_cast<void*>(experts->data));
        if (is_chosen[expert] == 0)
          workbench_.poison(first + expert * experts->expert_pitch, experts->expert_pitch);
      }
    }
  }

  void launch_after_late_writers(const std::function<void()>& launch, check::Findings* findings) const {
    const MoeParams& call = setting_.test.call;
    auto* ids = static_cast<u32*>(const_cast<void*>(call.ids));
    workbench_.poison(const_cast<void*>(call.x), size_t{call.x_pitch} * call.tokens);
    workbench_.enqueue_at_once([&] {
      start_late("copy_patterns", setting_.test, 1);
      launch();
    });
    start("compare_tokens", setting_.test, findings);
    workbench_.poison(ids, sizeof(u32) * call.pairs());
    workbench_.enqueue_at_once([&] {
      start_late("copy_words", static_cast<const u32*>(setting_.kept_ids), ids,
                 static_cast<u64>(call.pairs()));
      launch();
    });
  }

  std::string describe(const check::Findings& found) const {
    if (found.wrong > 0) {
      return formatted(
          "{} elements are wrong: y[{}, {}] is {:.6g}{} instead of {:.6g}, where {:.3g} off is allowed",
          found.wrong, found.index / shape_.hidden, found.index % shape_.hidden, found.found,
          found.unwritten ? ", as before the call," : "", found.expected, found.tolerance);
    }
    const auto* changed = std::ranges::mismatch(found.checksums_before, found.checksums_after).in1;
    if (changed == std::end(found.checksums_before)) return "";
    return changed - found.checksums_before < 3 ? "wrote into an input, or outside y"
                                                : "wrote outside its scratch memory";
  }

  Check check_;
  Shape shape_;
  Workbench& workbench_;
  std::byte* start_;
  Setting setting_;
};

}  // namespace

std::string run_check(Check check, const Shape& shape, const Kernel& kernel, Workbench& workbench) {
  return Checker(check, shape, scratch_bytes(shape, kernel.description()), workbench).run(kernel);
}

const char* check_file() { return kMoeChecks; }

}  // namespace tilehound::moe
