// Which configs can run an attention problem, and which the cost model expects to be fast.
#pragma once

#include <string>
#include <vector>

#include "ops/attention/shape.hpp"
#include "ops/problem.hpp"

namespace tilehound::attention {

struct Query {
  Shape shape;
  const gpu::Device& device;
  Mode mode = Mode::kMixed;
  bool scratch = true;  // Whether configs that need scratch memory may be offered.
};

// Best first, and never empty. Throws Cause::kUnavailable unless the GPU is a Hopper.
std::vector<Candidate> rank(const Query& query, size_t count);
std::vector<Candidate> neighbours(const Query& query, const Config& config);

// Why `config` cannot run the query; null if it can. A family without a model is taken at its word, and its
// launch description decides.
const char* cannot_run(const Query& query, const Config& config);

// For a feasible config. Empty if its family has no model.
Profile profile(const Query& query, const Config& config);

// Runs every valid call of this kind and these features, with no scratch. Throws as rank does.
Config general_config(const AttentionKind& kind, const AttentionFeatures& features,
                      const gpu::Device& device);

// As C++, such as "{.sinks = true}".
std::string initialiser(const AttentionFeatures& features);

jit::Program program(const AttentionKind& kind, const AttentionFeatures& features, const Config& config,
                     const gpu::Device& device);

}  // namespace tilehound::attention
