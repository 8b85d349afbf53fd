#include "ops/moe/trial.hpp"

#include <cmath>

#include "ops/moe/timed_routing.hpp"
#include "ops/moe/trial_checks.hpp"
#include "ops/moe/trial_operands.hpp"

namespace tilehound::moe {
namespace {

// The timed routing, with its chosen experts renumbered from 0.
std::vector<int> packed_ids(const Shape& shape, int& chosen) {
  std::vector<int> ids = timed_ids(shape);
  std::vector<int> numbers(shape.experts, -1);
  for (int& id : ids) {
    if (id >= 0 && numbers[id] < 0) numbers[id] = chosen++;
    if (id >= 0) id = numbers[id];
  }
  return ids;
}

class MoeTrial final : public Trial {
 public:
  MoeTrial(const Shape& shape, Workbench& workbench) : shape_(shape), workbench_(workbench) {
    workbench.arena(static_cast<double>(lay_out(1, nullptr).bytes()));
  }

  void constrain(const Constraints& constraints) override { constraints_ = constraints; }

  std::string cannot_run(const jit::Cubin& cubin) override try {
    const char* reason =
        moe::cannot_run(workbench_.loaded<Kernel>(cubin).description(), shape_, constraints_);
    return reason == nullptr ? "" : reason;
  } catch (const Error& error) {
    if (error.cause() == Cause::kOutOfMemory) throw;
    return error.what();
  }

  Usage usage(const jit::Cubin& cubin) override {
    const Kernel& kernel = workbench_.loaded<Kernel>(cubin);
    return Usage::of(scratch_bytes(shape_, kernel.description()), kernel.launches());
  }

  // Each set takes the next experts, so its weights are cold without a copy of all.
  void fill_operands(int sets) override {
    lay_out(sets, workbench_.arena(static_cast<double>(lay_out(sets, nullptr).bytes()))).fill(workbench_);
    int chosen = 0;
    std::vector<int> ids = packed_ids(shape_, chosen);
    for (const Layer& layer : layers_) {
      upload(layer.params.ids, std::as_bytes(std::span(ids)), workbench_);
      for (int& id : ids) id = id < 0 ? id : (id + chosen) % shape_.experts;
    }
  }

  TimedCall call(const jit::Cubin& cubin) override {
    return [this, &kernel = workbench_.loaded<Kernel>(cubin)](int set) {
      kernel.launch(layers_.at(set), scratch_, workbench_.stream());
    };
  }

  std::vector<check::Span> outputs(int set) const override {
    return {{layers_.at(set).params.y, u64{2} * shape_.tokens * shape_.hidden}};
  }

  std::vector<BaselineChoices> baselines() override { return {}; }

  std::string check(Check check, const jit::Cubin& cubin) override {
    return run_check(check, shape_, workbench_.loaded<Kernel>(cubin), workbench_);
  }

 private:
  Operands lay_out(int sets, std::byte* start) {
    constexpr double kColdAfterL2s = 8;
    const double cycle_bytes = kColdAfterL2s * static_cast<double>(workbench_.device().l2_bytes);
    const double copy_bytes = shape_.experts * shape_.expert_weights() * shape_.weight_bytes();
    const int copies = static_cast<int>(std::min<double>(std::ceil(cycle_bytes / copy_bytes), sets));
    Operands operands(start);
    // Kernels without a sort need the most.
    scratch_ = operands.reserve(static_cast<double>(scratch_bytes(shape_, {.most_pairs = kMaxMoePairs})));
    layers_.clear();
    for (int set = 0; set < sets; ++set) {
      Layer layer = set < copies ? dense_layer(shape_) : layers_[set % copies];
      if (set < copies) operands.add_weights(layer, false);
      operands.add_tokens(layer);
      layer.params.y = operands.reserve(2.0 * shape_.tokens * shape_.hidden);
      layers_.push_back(layer);
    }
    return operands;
  }

  Shape shape_;
  Workbench& workbench_;
  Constraints constraints_;
  std::vector<Layer> layers_;
  void* scratch_ = nullptr;
};

}  // namespace

std::unique_ptr<Trial> make_trial(const Shape& shape, Workbench& workbench) {
  return std::make_unique<MoeTrial>(shape, workbench);
}

}  // namespace tilehound::moe
