#include "ops/profile.hpp"

#include "base/format.hpp"
#include "ops/attention/flash_model.hpp"
#include "ops/attention/problem.hpp"
#include "ops/gemm/model.hpp"
#include "ops/gemm/problem.hpp"

namespace tilehound {
namespace {

Profile attention_profile(const attention::Shape& shape, const Target& target, const Config& config) {
  if (config.family->name != "flash") return {};
  const attention::Query query{shape, target.device, target.objective.mode};
  Profile found{.predicted_us = attention::flash_us(query, gemm::knobs_of<flash::Knobs>(config))};
  found.add_log("heads", shape.batch * shape.heads);
  found.add_log("shared_heads", shape.heads / shape.kv_heads);
  found.add_log("queries", shape.queries);
  found.add_log("keys", shape.keys);
  found.add_log("head_size", shape.kind.head_size);
  found.add("visible", attention::visible_pairs(shape) / static_cast<double>(shape.queries * shape.keys));
  found.add_flag("variable_lengths", shape.variable_lengths);
  return found;
}

}  // namespace

Profile profile_of(const Problem& problem, const Target& target, const Config& config) {
  if (const gemm::Shape* shape = gemm::shape_of(problem)) {
    const gemm::Alignment alignment = gemm::alignment_of(shape->kind, gemm::dense_call(*shape));
    const Objective& objective = target.objective;
    return gemm::profile({*shape, alignment, target.device, objective.mode, true, objective.constraints},
                         config);
  }
  if (const attention::Shape* shape = attention::shape_of(problem))
    return attention_profile(*shape, target, config);
  return {};
}

std::string genre_of(const Problem& problem) {
  const gemm::Shape* shape = gemm::shape_of(problem);
  if (shape == nullptr) return "any";
  const GemmKind& kind = shape->kind;
  return formatted("{}-to-{}-bit{}{}", 8 * size_of(kind.in), 8 * size_of(kind.out),
                   kind.grouped ? " grouped" : "", kind.gated() ? " gated" : "");
}

}  // namespace tilehound
