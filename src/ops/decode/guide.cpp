// Decoding kernels in words.
#include "ops/decode/guide.hpp"

#include "ops/decode/kernel.hpp"
#include "ops/decode/problem.hpp"

namespace tilehound::decode {
namespace {

const Shape& shape_in(const Problem& problem) { return static_cast<const DecodeProblem&>(problem).shape(); }

class DecodeGuide final : public Guide {
 public:
  Footprint footprint(const Problem& problem, const jit::Cubin& kernel) const override {
    const DecodeLaunch launch = read_launch(kernel);
    return {
        .threads = launch.threads,
        .shared_bytes = launch.shared_bytes,
        .work = formatted("{} layers for up to {} tokens in one cooperative launch, with a block on each SM",
                          shape_in(problem).layers, launch.tokens)};
  }

  std::map<std::string, std::string> standalone_values(const Problem& problem) const override {
    const Shape& shape = shape_in(problem);
    return {{"shape", formatted(".kind = Config::kind, .tokens = {}, .context = {}, .layers = {}",
                                shape.tokens, shape.context, shape.layers)}};
  }
};

}  // namespace

const Guide& guide() {
  static const DecodeGuide instance;
  return instance;
}

}  // namespace tilehound::decode
