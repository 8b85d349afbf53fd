// Which configs can run a GEMM, and which the cost models expect to be fast.
#pragma once

#include <string>
#include <vector>

#include "ops/gemm/shape.hpp"
#include "ops/problem.hpp"

namespace tilehound::gemm {

struct Query {
  Shape shape;  // K may be 0.
  Alignment alignment;
  const gpu::Device& device;
  Mode mode = Mode::kMixed;
  bool scratch = true;  // Whether configs that need scratch memory may be offered.
  Constraints constraints;
};

// Best first. Empty only if no config keeps the constraints. Throws Cause::kUnavailable before sm_80.
std::vector<Candidate> rank(const Query& asked, size_t count);
std::vector<Candidate> neighbours(const Query& asked, const Config& config);

// For a feasible config. 0 if its family has no model.
double predict_us(const Query& asked, const Config& config);

// Why `config` cannot run the query; null if it can. A family without a model is taken at its word, and its
// launch description decides.
const char* cannot_run(const Query& query, const Config& config);

// For a feasible config. Empty if its family has no model.
Profile profile(const Query& asked, const Config& config);

// Runs every valid call of this kind, with no scratch.
Config general_config(const GemmKind& kind, const gpu::Device& device);

// The line of a struct Config that defines `kind`.
std::string kind_source(const GemmKind& kind);

jit::Program program(const GemmKind& kind, const Config& config, const gpu::Device& device);

}  // namespace tilehound::gemm
