#include "ops/decode/streaming_model.hpp"

#include <algorithm>
#include <cmath>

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
  if (shape.tokens > knobs.tile_tokens) return "it takes fewer tokens";
  return Plan(knobs, shape.kind).launch.shared_bytes > device.shared_per_block
             ? "it needs too much shared memory"
             : nullptr;
}

// Of one layer. DRAM idles once the ring is full while the blocks wait for one another.
double layer_us(const Shape& shape, const gpu::Device& device, const Knobs& knobs, double stream_us) {
  constexpr double kBarrierUs = 2.5;
  constexpr double kLatencyUs = 1.4;  // Of a load, with DRAM just saturated.
  const double block_bytes_per_us = device.sustained_bandwidth / 1e6 / device.sms;
  const double in_flight = 1024.0 * knobs.in_flight;
  const double window = in_flight / (kLatencyUs * block_bytes_per_us);

  const int packs = shape.tokens * shape.kind.heads / Plan(knobs, shape.kind).pack;
  const int splits = std::clamp(device.sms / packs, 1, knobs.splits);
  const double key_bytes = 4.0 * shape.context * shape.kind.head_size / splits;
  const double keys_us = packs * splits < device.sms / 2 ? key_bytes / in_flight * kLatencyUs / 2 : 0;
  const double ring_us = knobs.stages * streaming::kStageBytes / block_bytes_per_us;
  const int barriers =
      (splits > 1 ? 6 : 5) + (shape.kind.output_norms != 0 || shape.kind.type == Dtype::kF16 ? 2 : 0);
  // Too small a window leaves DRAM short of requests, and too large a one makes every barrier wait for them.
  return stream_us * (1 + std::max(1 - window, 0.0) / 4) + keys_us +
         barriers * kBarrierUs * std::sqrt(window) / (1 + ring_us / 5);
}

}  // namespace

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
  for (const int in_flight : values_of("in_flight")) {
    for (const int splits : values_of("splits")) {
      Knobs knobs{.tile_tokens = shape.tokens > 8 ? 16 : 8, .in_flight = in_flight, .splits = splits};
      const auto fits = [&](int stages) {
        knobs.stages = stages;
        return infeasibility(shape, device, knobs) == nullptr;
      };
      if (std::ranges::any_of(depths, fits))
        ranked.push_back({config_of(streaming_family(), knobs),
                          shape.layers * layer_us(shape, device, knobs, stream_us / shape.layers)});
    }
  }
  std::ranges::stable_sort(ranked, {}, &Candidate::predicted_us);
  return ranked;
}

}  // namespace tilehound::decode
