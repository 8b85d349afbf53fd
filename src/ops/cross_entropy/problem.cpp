#include "ops/cross_entropy/problem.hpp"

#include <algorithm>
#include <cmath>

#include "base/hash.hpp"
#include "knobs/rows.hpp"
#include "ops/cross_entropy/operation.hpp"
#include "ops/cross_entropy/trial.hpp"
#include "ops/types.hpp"

namespace tilehound::cross_entropy {
namespace {

// In passes over the logits at DRAM's rate. The second read is free while the blocks' rows fit in L2, and
// DRAM idles unless enough bytes are in flight.
double passes(const Shape& shape, const gpu::Device& device, const rows::Knobs& knobs) {
  constexpr double kSaturatingBytes = 64 << 10;
  const double row_bytes = 2.0 * shape.classes;
  const double blocks = std::min(1.0 * knobs.blocks * device.sms, 1.0 * shape.rows);
  const double missed = std::max(1 - static_cast<double>(device.l2_bytes) / 2 / (blocks * row_bytes), 0.0);
  const double round_bytes = 16.0 * knobs.threads * knobs.loads;
  const double in_flight = blocks / device.sms * std::min(round_bytes, row_bytes);
  // A round that overhangs the row's end still takes its instructions.
  return (2 + missed) * std::max(kSaturatingBytes / in_flight, 1.0) + round_bytes / row_bytes / 8;
}

}  // namespace

const char* unsupported(const Shape& shape) {
  return shape.type == Dtype::kF16 || shape.type == Dtype::kBf16 ? nullptr
                                                                 : "cross-entropy takes only f16 or bf16";
}

const Operation& CrossEntropyProblem::operation() const { return kOperation; }

std::vector<Problem::Value> CrossEntropyProblem::fields() const {
  return {{"op", "cross_entropy"},
          {"rows", shape_.rows},
          {"classes", shape_.classes},
          {"dtype", std::string(to_string(shape_.type))}};
}

std::string CrossEntropyProblem::label() const {
  return formatted("cross_entropy {}x{} {}", shape_.rows, shape_.classes, to_string(shape_.type));
}

Signature CrossEntropyProblem::signature() const {
  return {hash_of(kCrossEntropyLaunchVersion, shape_.classes, shape_.type),
          shape_.rows,
          {shape_.rows, shape_.classes}};
}

ProblemPtr CrossEntropyProblem::with_tokens(int64_t tokens) const {
  return std::make_shared<CrossEntropyProblem>(Shape{static_cast<int>(tokens), shape_.classes, shape_.type});
}

std::vector<Candidate> CrossEntropyProblem::propose(const Target& target, size_t count) const {
  const Family& family = find_family("rows");
  const gpu::Device& device = target.device;
  if (!runs_on(family, device.compute))
    fail(Cause::kUnavailable, "{} is too old for cross-entropy, which needs compute capability 8.0",
         device.name);
  if (target.objective.constraints.any()) return {};
  const double pass_us = (limit_us(*this, device) - kLeastLaunchUs) / 2;
  std::vector<Candidate> ranked;
  for (const int threads : family.knobs[0].values) {
    for (const int blocks : family.knobs[1].values) {
      for (const int loads : family.knobs[2].values) {
        const rows::Knobs knobs{threads, blocks, loads};
        // More would not have the registers.
        if (threads * blocks > 1024 || threads * blocks * loads > 4096) continue;
        ranked.push_back(
            {config_of(family, knobs), kLeastLaunchUs + pass_us * passes(shape_, device, knobs)});
      }
    }
  }
  std::ranges::stable_sort(ranked, {}, &Candidate::predicted_us);
  ranked.resize(std::min(count, ranked.size()));
  return ranked;
}

Profile CrossEntropyProblem::profile(const Target& target, const Config& config) const {
  Profile found = Problem::profile(target, config);
  if (found.predicted_us == 0) return found;
  const auto knobs = knobs_of<rows::Knobs>(config);
  const double places = 1.0 * knobs.blocks * target.device.sms;
  const double waves = shape_.rows / places;
  const double rounds = shape_.classes / (8.0 * knobs.threads * knobs.loads);
  found.add_log("waves", waves);
  found.add("busy_share", waves / std::ceil(waves));
  found.add_log("rounds", rounds);
  found.add("rounds_filled", rounds / std::ceil(rounds));
  found.add_log("rows_over_l2", std::min<double>(places, shape_.rows) * 2 * shape_.classes /
                                    static_cast<double>(target.device.l2_bytes));
  return found;
}

jit::Program CrossEntropyProblem::program(const gpu::Device& device, const Config& config) const {
  const std::string constants = formatted("  static constexpr Dtype type = Dtype::{};\n",
                                          shape_.type == Dtype::kBf16 ? "kBf16" : "kF16");
  return instantiate(config, "cross_entropy/launch.h", constants, gpu::architecture(device));
}

std::unique_ptr<Trial> CrossEntropyProblem::trial(Workbench& workbench) const {
  return make_trial(shape_, workbench);
}

}  // namespace tilehound::cross_entropy
