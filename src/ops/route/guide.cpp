// Routing kernels in words.
#include "ops/route/guide.hpp"

#include "ops/route/kernel.hpp"
#include "ops/route/problem.hpp"

namespace tilehound::route {
namespace {

const Shape& shape_in(const Problem& problem) { return static_cast<const RouteProblem&>(problem).shape(); }

class RouteGuide final : public Guide {
 public:
  Footprint footprint(const Problem& problem, const jit::Cubin& kernel) const override {
    const RouteLaunch launch = read_launch(kernel);
    return {.threads = launch.threads,
            .work = formatted("{} blocks of {} tokens",
                              ceil_div(shape_in(problem).tokens, launch.block_tokens), launch.block_tokens)};
  }

  std::map<std::string, std::string> standalone_values(const Problem& problem) const override {
    const Shape& shape = shape_in(problem);
    return {{"shape", formatted(".kind = Config::kind, .tokens = {}, .top = {}, .top_groups = {}",
                                shape.tokens, shape.top, shape.top_groups)}};
  }
};

}  // namespace

const Guide& guide() {
  static const RouteGuide instance;
  return instance;
}

}  // namespace tilehound::route
