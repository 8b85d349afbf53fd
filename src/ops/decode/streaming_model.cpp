#include "ops/decode/streaming_model.hpp"

#include <algorithm>

#include "decode/streaming/plan.h"
#include "knobs/streaming.hpp"

namespace tilehound::decode {
namespace {

using streaming::Knobs;
using streaming::Plan;

const Family& streaming_family() { return find_family("streaming"); }

const std::vector<int>& values_of(std::string_view knob) {
  return std::ranges::find(streaming_family().knobs, knob, &Knob::name)->values;
}

const char* infeasibility(const Shape& shape, const gpu::Device& device, const Knobs& knobs) {
  const Plan plan(knobs, shape.kind);
  if (shape.tokens > knobs.tile_tokens) return "it takes fewer tokens";
  if (plan.input_registers > streaming::kMostInputRegisters) return "its input does not fit the registers";
  if (plan.launch.shared_bytes > device.shared_per_block) return "it needs too much shared memory";
  if (plan.rows_in_flight > knobs.stages * streaming::kTileRows) return "it has too few stages for in_flight";
  return nullptr;
}

// What a layer takes beyond its bytes: DRAM idles once the ring is full while the blocks wait for one
// another.
double stall_us(const Shape& shape, const gpu::Device& device, const Knobs& knobs) {
  constexpr double kBarrierUs = 2.5;
  constexpr double kBlockBytesPerUs = 70e3;
  const Plan plan(knobs, shape.kind);
  const int packs = shape.tokens * shape.kind.heads / plan.pack;
  const int splits = std::clamp(device.sms / packs, 1, knobs.splits);
  const double keys_us = 4.0 * shape.context * shape.kind.head_size / splits / kBlockBytesPerUs;
  const double ring_us = 1e6 * device.sms * knobs.stages * plan.stage_bytes / device.sustained_bandwidth;
  const int barriers = (splits > 1 ? 3 : 2) + 2 * shape.kind.output_norms;
  return kBarrierUs * (barriers + 2) / (1 + ring_us / 5) + (packs * splits < device.sms / 2 ? keys_us : 0);
}

}  // namespace

int most_tokens(const DecodeKind& kind) {
  return std::min(kMaxDecodeTokens,
                  streaming::kMostInputRegisters / Plan(Knobs{}, kind).input_registers * Knobs{}.tile_tokens);
}

const char* streaming_cannot_run(const Shape& shape, const gpu::Device& device, const Config& config) {
  return config.family == &streaming_family() ? infeasibility(shape, device, knobs_of<Knobs>(config))
                                              : nullptr;
}

std::vector<Candidate> rank_streaming(const Shape& shape, const gpu::Device& device, double stream_us) {
  if (!runs_on(streaming_family(), device.compute)) {
    fail(Cause::kUnavailable,
         "{} has compute capability {}.{}; a decoding step needs 9.0, as in an H100 or H200", device.name,
         device.compute / 10, device.compute % 10);
  }
  std::vector<int> depths = values_of("stages");
  std::ranges::sort(depths, std::greater{});
  std::vector<Candidate> ranked;
  for (const int tile_k : values_of("tile_k")) {
    for (const int in_flight : values_of("in_flight")) {
      for (const int splits : values_of("splits")) {
        Knobs knobs{.tile_tokens = shape.tokens > 8 ? 16 : 8,
                    .tile_k = tile_k,
                    .in_flight = in_flight,
                    .splits = splits};
        const auto fits = [&](int stages) {
          knobs.stages = stages;
          return infeasibility(shape, device, knobs) == nullptr;
        };
        if (std::ranges::any_of(depths, fits))
          ranked.push_back({config_of(streaming_family(), knobs),
                            stream_us + shape.layers * stall_us(shape, device, knobs)});
      }
    }
  }
  std::ranges::stable_sort(ranked, {}, &Candidate::predicted_us);
  return ranked;
}

}  // namespace tilehound::decode
