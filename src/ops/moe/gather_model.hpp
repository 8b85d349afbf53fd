// Which configs of the gather family can run a problem, and how fast.
#pragma once

#include "ops/moe/problem.hpp"

namespace tilehound::moe {

// Null if it can, or if the config is of another family.
const char* gather_cannot_run(const Shape& shape, const gpu::Device& device, const Config& config);

// All that are worth a try, best first. Throws Cause::kUnavailable on a GPU that the family does not run on.
std::vector<Candidate> rank_gather(const Shape& shape, const gpu::Device& device);

// For a config that can run it. Empty for one of another family.
Profile gather_profile(const Shape& shape, const gpu::Device& device, const Config& config);

// It runs every problem.
Config general_gather_config();

}  // namespace tilehound::moe
