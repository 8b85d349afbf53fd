// Attention's backward kernels in words.
#include "ops/attention_backward/guide.hpp"

#include "ops/attention/guide.hpp"
#include "ops/attention_backward/kernel.hpp"
#include "ops/attention_backward/problem.hpp"

namespace tilehound::attention_backward {
namespace {

const Shape& shape_in(const Problem& problem) { return static_cast<const BackwardProblem&>(problem).shape(); }

class BackwardGuide final : public Guide {
 public:
  Footprint footprint(const Problem& problem, const jit::Cubin& kernel) const override {
    const Shape& shape = shape_in(problem);
    const BackwardLaunch launch = read_launch(kernel);
    return {
        .threads = launch.threads,
        .shared_bytes = launch.shared_bytes,
        .work = formatted(
            "{} tiles of {} keys, each in up to {} steps of {} queries",
            shape.batch * shape.kv_heads * ceil_div<int64_t>(shape.keys, launch.tile_keys), launch.tile_keys,
            shape.heads / shape.kv_heads * ceil_div<int64_t>(shape.queries, launch.tile_queries),
            launch.tile_queries)};
  }

  std::map<std::string, std::string> standalone_values(const Problem& problem) const override {
    auto values = attention::guide().standalone_values(attention::AttentionProblem(shape_in(problem)));
    values["shape_of"] = "attention";
    return values;
  }

  std::map<std::string, jit::Program> helpers(const Problem& problem,
                                              const gpu::Device& device) const override {
    const attention::AttentionProblem forward(shape_in(problem));
    return {{"check/forward.cubin", forward.program(device, forward.general_config(device))}};
  }
};

}  // namespace

const Guide& guide() {
  static const BackwardGuide instance;
  return instance;
}

}  // namespace tilehound::attention_backward
