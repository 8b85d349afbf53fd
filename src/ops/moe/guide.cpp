// The kernels of a mixture of experts in words.
#include "ops/moe/guide.hpp"

#include "ops/moe/kernel.hpp"
#include "ops/moe/problem.hpp"

namespace tilehound::moe {
namespace {

const Shape& shape_in(const Problem& problem) { return static_cast<const MoeProblem&>(problem).shape(); }

class MoeGuide final : public Guide {
 public:
  Footprint footprint(const Problem& problem, const jit::Cubin& kernel) const override {
    const MoeLaunch launch = read_launch(kernel);
    return {.threads = launch.up.threads,
            .shared_bytes = launch.up.shared_bytes,
            .work = formatted(
                "{} pairs of a token and an expert, sorted {}; tiles of {} and then {} weight rows",
                shape_in(problem).pairs(), launch.most_pairs == 0 ? "by a kernel" : "in the products",
                launch.up.tile_rows, launch.down.tile_rows)};
  }

  std::map<std::string, std::string> standalone_values(const Problem& problem) const override {
    const Shape& shape = shape_in(problem);
    return {{"shape", formatted(".kind = Config::kind, .tokens = {}, .experts = {}, .top = {}, .hidden = {}, "
                                ".intermediate = {}, .ranks = {}",
                                shape.tokens, shape.experts, shape.top, shape.hidden, shape.intermediate,
                                shape.ranks)}};
  }
};

}  // namespace

const Guide& guide() {
  static const MoeGuide instance;
  return instance;
}

}  // namespace tilehound::moe
