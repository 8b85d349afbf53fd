#include "ops/attention/space.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "ops/attention/flash_model.hpp"

namespace tilehound::attention {
namespace {

const Family& flash_family() { return find_family("flash"); }

void require_hopper(const gpu::Device& device) {
  if (runs_on(flash_family(), device.compute)) return;
  fail(Cause::kUnavailable, "{} has compute capability {}.{}; attention needs 9.0, as in an H100 or H200",
       device.name, device.compute / 10, device.compute % 10);
}

// In their order, and each once.
std::vector<Candidate> feasible(const Query& query, const std::vector<flash::Knobs>& choices) {
  std::vector<Candidate> candidates;
  for (const flash::Knobs& knobs : choices) {
    Config config = config_of(flash_family(), knobs);
    if (!has_declared_values(config) || flash_cannot_run(query, knobs) != nullptr) continue;
    if (std::ranges::count(candidates, config, &Candidate::config) > 0) continue;
    candidates.push_back({std::move(config), flash_us(query, knobs)});
  }
  return candidates;
}

}  // namespace

std::vector<Candidate> rank(const Query& query, size_t count) {
  require_hopper(query.device);
  std::vector<Candidate> candidates = feasible(query, flash_proposals(query));
  if (candidates.empty())
    fail(Cause::kBadInput, "the problem has more tiles or larger strides than kernels can index");
  std::ranges::stable_sort(candidates, {}, &Candidate::predicted_us);
  candidates.resize(std::min(count, candidates.size()));
  return candidates;
}

std::vector<Candidate> neighbours(const Query& query, const Config& config) {
  if (config.family != &flash_family()) return {};
  std::vector<Candidate> candidates =
      feasible(query, flash_neighbours(query, knobs_of<flash::Knobs>(config)));
  std::erase_if(candidates, [&](const Candidate& candidate) { return candidate.config == config; });
  return candidates;
}

const char* cannot_run(const Query& query, const Config& config) {
  return config.family == &flash_family() ? flash_cannot_run(query, knobs_of<flash::Knobs>(config)) : nullptr;
}

Profile profile(const Query& query, const Config& config) {
  if (config.family != &flash_family()) return {};
  const Shape& shape = query.shape;
  Profile found = flash_profile(query, knobs_of<flash::Knobs>(config));
  found.add_log("heads", shape.batch * shape.heads);
  found.add_log("shared_heads", shape.heads / shape.kv_heads);
  found.add_log("queries", shape.queries);
  found.add_log("keys", shape.keys);
  found.add_log("head_size", shape.kind.head_size);
  found.add("visible", visible_pairs(shape) / static_cast<double>(shape.queries * shape.keys));
  found.add_flag("variable_lengths", shape.variable_lengths);
  return found;
}

Config general_config(const AttentionKind& kind, const AttentionFeatures& features,
                      const gpu::Device& device) {
  require_hopper(device);
  flash::Knobs knobs{.tile_keys = kind.head_size > 128 ? 64 : 128};
  if (features.fp8_cache) knobs.consumers = 1;
  return config_of(flash_family(), knobs);
}

std::string initialiser(const AttentionFeatures& features) {
  std::vector<std::string> members;
  for (const auto& [name, has] : {std::pair{"softcap", features.softcap},
                                  {"sinks", features.sinks},
                                  {"key_ranges", features.key_ranges},
                                  {"paged", features.paged},
                                  {"fp8_cache", features.fp8_cache}}) {
    if (has) members.push_back(formatted(".{} = true", name));
  }
  return "{" + join(members, ", ") + "}";
}

jit::Program program(const AttentionKind& kind, const AttentionFeatures& features, const Config& config,
                     const gpu::Device& device) {
  const std::string constants = formatted(
      "  static constexpr AttentionKind kind{{.type = Dtype::{}, .head_size = {}}};\n"
      "  static constexpr AttentionFeatures features{};\n"
      "  static constexpr int compute = {};\n",
      kind.type == Dtype::kBf16 ? "kBf16" : "kF16", kind.head_size, initialiser(features), device.compute);
  return instantiate(config, "attention/launch.h", constants, gpu::architecture(device));
}

}  // namespace tilehound::attention
