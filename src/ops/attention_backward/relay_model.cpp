#include "ops/attention_backward/relay_model.hpp"

#include <algorithm>
#include <cmath>

#include "attention_backward/relay/plan.h"
#include "knobs/relay.hpp"
#include "ops/attention_backward/schedule.hpp"

namespace tilehound::attention_backward {
namespace {

using relay::Knobs;
using relay::Plan;

const Family& relay_family() { return find_family("relay"); }

// The timetable says what the schedule's knobs do to the balance. What they do to waits and to L2 is only
// known to be least at one value.
double relay_us(const Shape& shape, const gpu::Device& device, const Knobs& knobs) {
  constexpr double kLaunchesUs = 8;
  constexpr int kWideSpacing = 15;  // Its steps take longer, and twice as much of L2.
  const Plan plan(knobs, shape.kind, shape.features.softcap);
  const double share_of_peak = plan.wide ? 0.55 : 0.85;
  const double steps = make_timetable(plan.launch, attention::dense_call(shape), device.sms).steps;
  const double step_flops = 10.0 * plan.tile_keys * plan.tile_queries * plan.slabs * relay::kSlabElements;
  const double prepared_bytes =
      4.0 * static_cast<double>(shape.batch * shape.heads * shape.queries) * plan.width;
  const auto doublings = [](int value, int best) { return std::abs(std::log2(1.0 * value / best)); };
  const double loss = 0.02 * doublings(knobs.spacing, plan.wide ? kWideSpacing : Knobs{}.spacing) +
                      0.02 * doublings(knobs.most_steps, Knobs{}.most_steps);
  return kLaunchesUs + 1e6 * prepared_bytes / device.sustained_bandwidth +
         1e6 * steps * step_flops * device.sms / (share_of_peak * device.sustained_flops) * (1 + loss);
}

}  // namespace

Profile relay_profile(const Shape& shape, const gpu::Device& device, const Config& config) {
  if (config.family != &relay_family()) return {};
  Profile found{.predicted_us = relay_us(shape, device, knobs_of<Knobs>(config))};
  found.add_log("shared_heads", shape.heads / shape.kv_heads);
  found.add_log("keys_per_sm", static_cast<double>(shape.batch * shape.kv_heads * shape.keys) / device.sms);
  found.add("visible", attention::visible_pairs(shape) / static_cast<double>(shape.queries * shape.keys));
  return found;
}

std::vector<Candidate> rank_relay(const Shape& shape, const gpu::Device& device) {
  if (!runs_on(relay_family(), device.compute)) {
    fail(Cause::kUnavailable,
         "{} has compute capability {}.{}; attention's backward pass needs 9.0, as in an H100 or H200",
         device.name, device.compute / 10, device.compute % 10);
  }
  // The defaults, and each other value of one knob.
  std::vector<Config> configs{default_config(relay_family())};
  for (size_t knob = 0; knob < relay_family().knobs.size(); ++knob) {
    for (const int value : relay_family().knobs[knob].values) {
      Config other = configs.front();
      other.values[knob] = value;
      if (other != configs.front()) configs.push_back(other);
    }
  }
  std::vector<Candidate> ranked;
  ranked.reserve(configs.size());
  for (const Config& config : configs)
    ranked.push_back({config, relay_us(shape, device, knobs_of<Knobs>(config))});
  std::ranges::stable_sort(ranked, {}, &Candidate::predicted_us);
  return ranked;
}

}  // namespace tilehound::attention_backward
