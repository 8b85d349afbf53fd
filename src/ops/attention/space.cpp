#include "ops/attention/space.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "ops/attention/flash_model.hpp"
#include "ops/gemm/model.hpp"

namespace tilehound::attention {
namespace {

const Family& flash_family() { return find_family("flash"); }

bool is_for(const Family& family, const gpu::Device& device) {
  return device.compute >= family.min_compute && device.compute <= family.max_compute;
}

void require_hopper(const gpu::Device& device) {
  if (is_for(flash_family(), device)) return;
  fail(Cause::kUnavailable, "{} has compute capability {}.{}; attention needs 9.0, as in an H100 or H200",
       device.name, device.compute / 10, device.compute % 10);
}

// In their order, and each once.
std::vector<Candidate> feasible(const Query& query, const std::vector<flash::Knobs>& choices) {
  std::vector<Candidate> candidates;
  for (const flash::Knobs& knobs : choices) {
    Config config = gemm::config_of(flash_family(), knobs);
    const bool declared = std::ranges::equal(
        config.family->knobs, config.values,
        [](const Knob& knob, int value) { return std::ranges::count(knob.values, value) > 0; });
    if (!declared || flash_objection(query, knobs) != nullptr) continue;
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
      feasible(query, flash_neighbours(query, gemm::knobs_of<flash::Knobs>(config)));
  std::erase_if(candidates, [&](const Candidate& candidate) { return candidate.config == config; });
  return candidates;
}

std::string objection(const Query& query, const Config& config) {
  const Family& family = *config.family;
  if (family.operation != "attention")
    return formatted("{} is a family for {}", family.name, family.operation);
  if (!is_for(family, query.device))
    return formatted("{} does not run on {}", family.name, query.device.name);
  if (&family != &flash_family()) return "";
  const char* reason = flash_objection(query, gemm::knobs_of<flash::Knobs>(config));
  return reason == nullptr ? "" : reason;
}

Config general_config(const AttentionKind& kind, const gpu::Device& device) {
  require_hopper(device);
  return gemm::config_of(flash_family(), flash::Knobs{.tile_keys = kind.head_size > 128 ? 64 : 128});
}

jit::Program program(const AttentionKind& kind, const Config& config, const gpu::Device& device) {
  const std::string constants = formatted(
      "  static constexpr AttentionKind kind{{.type = Dtype::{}, .head_size = {}}};\n"
      "  static constexpr int compute = {};\n",
      kind.type == Dtype::kBf16 ? "kBf16" : "kF16", kind.head_size, device.compute);
  return instantiate(config, "attention/launch.h", constants, gpu::architecture(device));
}

}  // namespace tilehound::attention
