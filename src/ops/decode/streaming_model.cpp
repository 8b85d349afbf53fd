#include "ops/decode/streaming_model.hpp"

#include <algorithm>
#include <cmath>

#include "decode/streaming/plan.h"
#include "knobs/streaming.hpp"
#include "tilehound/tilehound.h"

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
  const Plan plan(knobs, shape.kind);
  if (plan.wide != (shape.tokens > kFewTokens)) return "64 tokens are only for more than 16";
  if (!plan.wide && knobs.split_k > 1) return "split_k is for 64 tokens";
  if (ceil_div(plan.rows_in_flight, streaming::kTileRows) + 4 > knobs.stages)
    return "it has too few stages for in_flight";
  if (plan.launch.least_blocks > device.sms) return "the GPU has too few SMs for split_k";
  if (plan.launch.scratch_bytes > int{TILEHOUND_MAX_SCRATCH_BYTES}) return "it needs too much scratch memory";
  return plan.launch.shared_bytes > device.shared_per_block ? "it needs too much shared memory" : nullptr;
}

// Of one layer. DRAM idles once the ring is full while the blocks wait for one another.
double layer_us(const Shape& shape, const gpu::Device& device, const Knobs& knobs, double stream_us) {
  constexpr double kExchangeUs = 1.7;
  constexpr double kHoldUs = 1;
  constexpr double kRoutingUs = 7;     // Two exchanges and a load, with the ring empty.
  constexpr double kLatencyUs = 1.4;   // Of a load, with DRAM just saturated.
  constexpr double kInputShare = 0.1;  // What unsplit products lose by reading a wide input from L2.
  const double block_bytes_per_us = device.sustained_bandwidth / 1e6 / device.sms;
  const double in_flight = 1024.0 * knobs.in_flight;
  // With 4 bits the consumers are the limit, so DRAM need not be saturated.
  const bool is_4_bits = packed::is_int4(shape.kind.format) || packed::is_fp4(shape.kind.format);
  const double window = in_flight / ((is_4_bits ? 0.75 : 1) * kLatencyUs * block_bytes_per_us);

  const double ring_us = knobs.stages * Plan(knobs, shape.kind).stage_bytes / block_bytes_per_us;
  const int exchanges = Plan(knobs, shape.kind).separate_norms ? 8 : 6;
  // Reading an input over and over costs in step with its size, and with how long the blocks wait for the
  // last.
  const double polling = shape.tokens * std::pow(shape.kind.hidden / 2048.0, 3) / 5;
  // A wide product polls only its first batch. With quantised weights, the blocks finish close together.
  const bool polls_little = shape.tokens > kFewTokens || shape.kind.is_quantised();
  const double holding_us = kHoldUs * (knobs.hold != 0 ? 1 : polls_little ? 0 : polling);
  // Too small a window leaves DRAM short of requests, and too large a one makes every exchange wait behind
  // them.
  const double inputs = shape.tokens > kFewTokens ? kInputShare / knobs.split_k : 0;
  return stream_us * (1 + inputs + std::max(1 - window, 0.0) / 4) + holding_us +
         (shape.kind.is_routed() ? kRoutingUs : 0) +
         exchanges * kExchangeUs * std::sqrt(window) / (1 + ring_us / 5);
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
    for (const int hold : values_of("hold")) {
      for (const int split_k : values_of("split_k")) {
        Knobs knobs{.tile_tokens = tile_tokens_for(shape.tokens),
                    .in_flight = in_flight,
                    .hold = hold,
                    .split_k = split_k};
        const auto fits = [&](int stages) {
          knobs.stages = stages;
          return infeasibility(shape, device, knobs) == nullptr;
        };
        if (std::ranges::any_of(depths, fits))
          ranked.push_back({config_of(streaming_family(), knobs),
                            shape.layers * layer_us(shape, device, knobs, stream_us / shape.layers)});
      }
    }
  }
  std::ranges::stable_sort(ranked, {}, &Candidate::predicted_us);
  return ranked;
}

}  // namespace tilehound::decode
