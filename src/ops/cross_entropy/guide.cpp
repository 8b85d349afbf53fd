// Cross-entropy kernels in words.
#include "ops/cross_entropy/guide.hpp"

#include "ops/cross_entropy/kernel.hpp"
#include "ops/cross_entropy/problem.hpp"

namespace tilehound::cross_entropy {
namespace {

const Shape& shape_in(const Problem& problem) {
  return static_cast<const CrossEntropyProblem&>(problem).shape();
}

class CrossEntropyGuide final : public Guide {
 public:
  Footprint footprint(const Problem& problem, const jit::Cubin& kernel) const override {
    const CrossEntropyLaunch launch = read_launch(kernel);
    return {.threads = launch.threads,
            .work = formatted("{} rows, each in two passes by one block; at most {} on an SM",
                              shape_in(problem).rows, launch.blocks_per_sm)};
  }

  std::map<std::string, std::string> standalone_values(const Problem& problem) const override {
    const Shape& shape = shape_in(problem);
    return {
        {"shape", formatted(".rows = {}, .classes = {}, .type = Config::type", shape.rows, shape.classes)}};
  }
};

}  // namespace

const Guide& guide() {
  static const CrossEntropyGuide instance;
  return instance;
}

}  // namespace tilehound::cross_entropy
