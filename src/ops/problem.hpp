// What to compute. The referee, the search, the database and the CLI know operations only through this.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "gpu/device.hpp"
#include "jit/program.hpp"
#include "ops/family.hpp"
#include "ops/objective.hpp"

namespace tilehound {

class Problem;
class Trial;
class Workbench;
using ProblemPtr = std::shared_ptr<const Problem>;

struct Candidate {
  Config config;
  double predicted_us = 0;
};

// Where a kernel is to run, and what it is to be good at.
struct Target {
  gpu::Device device;
  Objective objective;
};

constexpr const char* kUnconstrainable = "this operation has neither an SM limit nor batch invariance";

class Problem {
 public:
  using Field = std::pair<std::string, std::variant<int64_t, std::string>>;

  virtual ~Problem() = default;

  // Canonical, and the key in databases: "gemm:m=16,n=4096,k=4096,batch=1,dtype=f16,out=f16,layout=tn,...".
  virtual std::string text() const = 0;
  // Short, for tables and messages: "16x4096x4096 f16 tn".
  virtual std::string label() const = 0;
  // For JSON and CSV, "op" first.
  virtual std::vector<Field> fields() const = 0;

  virtual double flops() const = 0;
  // How fast the device does this problem's arithmetic at best, if its 16-bit rate is 1.
  virtual double relative_rate(const gpu::Device& /*device*/) const { return 1; }
  // Each input read once and each output written once.
  virtual double bytes() const = 0;

  // The size that is a run-time argument of every kernel, and the same problem with another.
  virtual int64_t tokens() const = 0;
  virtual ProblemPtr with_tokens(int64_t tokens) const = 0;

  // The `count` configs that the cost model expects to be fastest, best first. Never empty on a supported
  // GPU; throws Cause::kBadInput if no config keeps the objective's constraints.
  virtual std::vector<Candidate> rank(const Target& target, size_t count) const = 0;
  // Feasible configs one step from `config`, the most promising first.
  virtual std::vector<Candidate> neighbours(const Target& target, const Config& config) const = 0;
  // Why `config` cannot run this problem; empty if it can.
  virtual std::string objection(const gpu::Device& device, const Config& config) const = 0;
  // Why `config`, which can run this problem, would break the objective's constraints; empty if it keeps
  // them.
  virtual std::string breach(const Target& target, const Config& /*config*/) const {
    return target.objective.constraints.any() ? kUnconstrainable : "";
  }
  virtual jit::Program program(const gpu::Device& device, const Config& config) const = 0;
  // A config that runs every problem of this one's types, layout and epilogue, however its operands lie.
  virtual Config general_config(const gpu::Device& device) const = 0;

  // Operands, reference and baselines, for the referee.
  virtual std::unique_ptr<Trial> trial(Workbench& workbench) const = 0;
};

// Reads Problem::text(). Throws Cause::kBadInput.
ProblemPtr parse_problem(std::string_view text);

// The hardware limit: the time at the device's sustained rates, plus 1 µs for a launch.
double limit_us(const Problem& problem, const gpu::Device& device);

}  // namespace tilehound
