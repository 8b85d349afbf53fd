#include "ops/weight_gradient/problem.hpp"

#include "base/hash.hpp"
#include "ops/arguments.hpp"
#include "ops/types.hpp"
#include "ops/weight_gradient/kernel.hpp"
#include "ops/weight_gradient/operation.hpp"
#include "ops/weight_gradient/trial.hpp"
#include "weight_gradient/ragged/plan.h"

namespace tilehound::weight_gradient {

const char* unsupported(const Shape& shape) {
  if (shape.type != Dtype::kF16 && shape.type != Dtype::kBf16)
    return "a weight gradient takes only f16 or bf16";
  if (shape.height % 8 != 0 || shape.width % 8 != 0)
    return "a weight gradient's height and width must be multiples of 8";
  return 2 * shape.output_elements() < kMaxSpanBytes ? nullptr : "a weight gradient must be under 1 TiB";
}

const Operation& GradientProblem::operation() const { return kOperation; }

std::vector<Problem::Value> GradientProblem::fields() const {
  return {{"op", "weight_gradient"}, {"rows", shape_.rows},   {"groups", shape_.groups},
          {"height", shape_.height}, {"width", shape_.width}, {"dtype", std::string(to_string(shape_.type))}};
}

std::string GradientProblem::label() const {
  return formatted("weight_gradient {} into {}x{}x{} {}", shape_.rows, shape_.groups, shape_.height,
                   shape_.width, to_string(shape_.type));
}

Signature GradientProblem::signature() const {
  return {hash_of(kWeightGradientLaunchVersion, shape_.groups, shape_.height, shape_.width, shape_.type),
          shape_.rows,
          {shape_.rows, shape_.height, shape_.width, shape_.groups}};
}

double GradientProblem::bytes() const {
  return 2 * (1.0 * shape_.rows * (shape_.height + shape_.width) + shape_.output_elements());
}

ProblemPtr GradientProblem::with_tokens(int64_t tokens) const {
  Shape shape = shape_;
  shape.rows = static_cast<int>(tokens);
  return std::make_shared<GradientProblem>(shape);
}

// No model tells the configs apart. The default comes first, and then those that differ from it in one knob.
std::vector<Candidate> GradientProblem::propose(const Target& target, size_t count) const {
  const Family& family = find_family("ragged");
  if (!runs_on(family, target.device.compute) || target.device.clusters.at(ragged::kCluster) == 0)
    fail(Cause::kUnavailable, "a weight gradient needs Hopper's clusters, which {} lacks",
         target.device.name);
  if (!keeps(target.objective.constraints, ragged::kCluster)) return {};
  const Candidate first{default_config(family), limit_us(*this, target.device)};
  std::vector<Candidate> ranked{first};
  for (size_t knob = 0; knob < family.knobs.size(); ++knob) {
    for (const int value : std::span(family.knobs[knob].values).subspan(1))
      ranked.emplace_back(first).config.values[knob] = value;
  }
  ranked.resize(std::min(count, ranked.size()));
  return ranked;
}

jit::Program GradientProblem::program(const gpu::Device& device, const Config& config) const {
  return instantiate(config, "weight_gradient/launch.h",
                     shape_.type == Dtype::kBf16 ? "  static constexpr Dtype type = Dtype::kBf16;\n"
                                                 : "  static constexpr Dtype type = Dtype::kF16;\n",
                     gpu::architecture(device));
}

std::unique_ptr<Trial> GradientProblem::trial(Workbench& workbench) const {
  return make_trial(shape_, workbench);
}

}  // namespace tilehound::weight_gradient
