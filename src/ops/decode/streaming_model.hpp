// Which configs of the streaming family can run a problem, and how fast.
#pragma once

#include "ops/decode/problem.hpp"

namespace tilehound::decode {

// Null if it can, or if the config is of another family.
const char* streaming_cannot_run(const Shape& shape, const gpu::Device& device, const Config& config);

// All that are worth a try, best first. `stream_us` is the time of the problem's bytes. Throws
// Cause::kUnavailable on a GPU that the family does not run on.
std::vector<Candidate> rank_streaming(const Shape& shape, const gpu::Device& device, double stream_us);

}  // namespace tilehound::decode
