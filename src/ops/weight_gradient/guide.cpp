// A weight gradient's kernels in words.
#include "ops/weight_gradient/guide.hpp"

#include "ops/weight_gradient/kernel.hpp"
#include "ops/weight_gradient/problem.hpp"

namespace tilehound::weight_gradient {
namespace {

const Shape& shape_in(const Problem& problem) { return static_cast<const GradientProblem&>(problem).shape(); }

class GradientGuide final : public Guide {
 public:
  Footprint footprint(const Problem& problem, const jit::Cubin& kernel) const override {
    const Shape& shape = shape_in(problem);
    const WeightGradientLaunch launch = read_launch(kernel);
    return {.threads = launch.threads,
            .shared_bytes = launch.shared_bytes,
            .cluster = launch.cluster,
            .work = formatted("{0} groups of {1} x {2} tiles of {3}x{3}, each in steps of {4} rows",
                              shape.groups, ceil_div(shape.height, launch.tile),
                              ceil_div(shape.width, launch.tile), launch.tile, launch.step_rows)};
  }

  std::map<std::string, std::string> standalone_values(const Problem& problem) const override {
    const Shape& shape = shape_in(problem);
    return {{"shape", formatted(".rows = {}, .groups = {}, .height = {}, .width = {}, .type = Config::type",
                                shape.rows, shape.groups, shape.height, shape.width)}};
  }
};

}  // namespace

const Guide& guide() {
  static const GradientGuide instance;
  return instance;
}

}  // namespace tilehound::weight_gradient
