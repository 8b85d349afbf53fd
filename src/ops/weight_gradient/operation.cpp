#include "ops/weight_gradient/operation.hpp"

#include "ops/types.hpp"
#include "ops/weight_gradient/call.hpp"
#include "ops/weight_gradient/guide.hpp"
#include "ops/weight_gradient/kernel.hpp"

namespace tilehound::weight_gradient {
namespace {

class GradientLauncher final : public Launcher {
 public:
  GradientLauncher(const jit::Cubin& cubin, const gpu::Device& device) : kernel_(cubin, device) {}

  size_t scratch_bytes(const Call& /*call*/) const override { return kScratchBytes; }

  void launch(const Call& call, const Pointers& at, void* scratch, CUstream stream,
              int sm_limit) const override {
    kernel_.launch(static_cast<const GradientCall&>(call).params_at(at), scratch, stream, sm_limit);
  }

 private:
  Kernel kernel_;
};

class GradientSolution final : public Solution {
 public:
  explicit GradientSolution(jit::CubinPtr cubin) : cubin_(std::move(cubin)), launch_(read_launch(*cubin_)) {}

  bool can_run(const Call& call, const Demands& demands, const gpu::Device& /*device*/) const override {
    return static_cast<const GradientCall&>(call).problem().shape().type == launch_.type &&
           launch_.cluster <= demands.largest_cluster && keeps(demands.constraints, launch_.cluster);
  }

  std::unique_ptr<Launcher> load(const gpu::Device& device) const override {
    return std::make_unique<GradientLauncher>(*cubin_, device);
  }

 private:
  jit::CubinPtr cubin_;
  WeightGradientLaunch launch_;
};

ProblemPtr problem_of_fields(const FieldValues& given) {
  const auto size = [&](const char* name, int most) { return static_cast<int>(given.size(name, most)); };
  const Shape shape{size("rows", kMaxRows), size("groups", kMaxGroups), size("height", kMaxSide),
                    size("width", kMaxSide), parse_dtype(given.word("dtype", "f16"))};
  if (const char* reason = unsupported(shape)) fail(Cause::kBadInput, "{}", reason);
  return std::make_shared<GradientProblem>(shape);
}

constexpr Field kFields[] = {{"rows", Field::kSize, true},
                             {"groups", Field::kSize, true},
                             {"height", Field::kSize, true},
                             {"width", Field::kSize, true},
                             {"dtype", Field::kType}};

constexpr const char* kOperandNames[] = {"a", "b", "group_ends", "d"};

}  // namespace

const Operation kOperation{.name = "weight_gradient",
                           .title = "a weight gradient",
                           .legend = "A weight gradient sums its rows into groups x height x width.",
                           .baselines = "missing: benchmarks/training.py compares it with torch._grouped_mm.",
                           .tokens = "number of rows",
                           .fields = kFields,
                           .operands = kOperandNames,
                           .has_constraints = true,
                           .needs_scratch = true,
                           .make_problem = problem_of_fields,
                           .read_call = [](const void* args) -> std::unique_ptr<Call> {
                             return std::make_unique<GradientCall>(
                                 static_cast<const tilehound_weight_gradient_args*>(args), Purpose::kLaunch);
                           },
                           .read_solution = [](const jit::CubinPtr& cubin,
                                               std::string_view /*config*/) -> std::unique_ptr<Solution> {
                             return std::make_unique<GradientSolution>(cubin);
                           },
                           .guide = guide};

}  // namespace tilehound::weight_gradient
