// How fast the configs of the relay family run a problem.
#pragma once

#include "ops/attention_backward/problem.hpp"

namespace tilehound::attention_backward {

// All that are worth a try, best first. Throws Cause::kUnavailable on a GPU that the family does not run on.
std::vector<Candidate> rank_relay(const Shape& shape, const gpu::Device& device);

// Empty for a config of another family.
Profile relay_profile(const Shape& shape, const gpu::Device& device, const Config& config);

}  // namespace tilehound::attention_backward
