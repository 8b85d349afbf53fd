// What the host knows about a built-in family: which configs are feasible, and how fast they should be.
#pragma once

#include <array>
#include <bit>
#include <functional>

#include "ops/gemm/constraints.hpp"
#include "ops/gemm/space.hpp"

namespace tilehound::gemm {

class Model {
 public:
  virtual ~Model() = default;

  virtual const Family& family() const = 0;

  // Null if the config compiles without spills for the query's kind and device, accepts its call, and has
  // a launch without violation(). Under an SM limit, the query's device has only that many SMs.
  virtual const char* cannot_run(const Query& query, const Config& config) const = 0;

  // Only for feasible configs.
  virtual double predict_us(const Query& query, const Config& config) const = 0;

  // The terms of that prediction, and whatever else helps a policy to correct it.
  virtual void add_traits(const Query& /*query*/, const Config& /*config*/, Profile& /*profile*/) const {}

  // The best `count` feasible configs, in any order, or more. Knobs that the model cannot judge get a sound
  // default, and are left to neighbours().
  virtual std::vector<Candidate> propose(const Query& query, size_t count) const = 0;

  // Configs worth trying if `config` is fast, the most promising first. Infeasible ones are dropped later.
  virtual std::vector<Config> neighbours(const Query& query, const Config& config) const = 0;
};

const Model& hopper_model();
const Model& packed_model();
const Model& portable_model();
const Model& simt_model();

// Their loads and stores work at any alignment.
Config portable_general_config(const GemmKind& kind, const gpu::Device& device);
Config simt_general_config();
Config packed_general_config();

}  // namespace tilehound::gemm
