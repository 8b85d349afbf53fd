// What to compute. The referee, the search, the database and the CLI know operations only through this.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "gpu/device.hpp"
#include "ops/family.hpp"
#include "ops/objective.hpp"
#include "ops/profile.hpp"

namespace tilehound {

struct Operation;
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
  bool scratch = true;  // Whether it may need scratch memory.
};

// By which the runtime finds a call's winner. A winner also serves fewer tokens of its series.
struct Signature {
  uint64_t series = 0;  // A hash of all but the tokens, within one process.
  int64_t tokens = 0;
  std::array<int64_t, 4> sizes{};  // By which the nearest other problem is found.
};

class Problem {
 public:
  using Value = std::pair<std::string, std::variant<int64_t, std::string>>;

  virtual ~Problem() = default;

  virtual const Operation& operation() const = 0;

  // For JSON and CSV: "op", and then the operation's fields.
  virtual std::vector<Value> fields() const = 0;
  // Canonical, and the key in databases: "gemm:m=16,n=4096,k=4096,batch=1,dtype=f16,out=f16,layout=tn,...".
  virtual std::string text() const;
  // Short, for tables and messages: "16x4096x4096 f16 tn".
  virtual std::string label() const { return text(); }
  // Allocates nothing.
  virtual Signature signature() const = 0;

  virtual double flops() const = 0;
  // How fast the device does this problem's arithmetic at best, if its 16-bit rate is 1.
  virtual double relative_rate(const gpu::Device& /*device*/) const { return 1; }
  // Each input read once and each output written once.
  virtual double bytes() const = 0;

  // The size that is a run-time argument of every kernel, and the same problem with another.
  int64_t tokens() const { return signature().tokens; }
  virtual ProblemPtr with_tokens(int64_t tokens) const = 0;

  // The `count` configs that the cost model expects to be fastest, best first. Empty only if none fits on the
  // GPU and keeps the objective's constraints. Throws Cause::kUnavailable on a GPU that has no family for it.
  virtual std::vector<Candidate> propose(const Target& target, size_t count) const = 0;
  // The same, but never empty: it throws instead, with Cause::kBadInput under constraints.
  std::vector<Candidate> rank(const Target& target, size_t count) const;
  // Feasible configs one step from `config`, the most promising first. By default, those that differ in one
  // knob and have a profile.
  virtual std::vector<Candidate> neighbours(const Target& target, const Config& config) const;
  // Why `config` cannot run this problem, or would break the objective's constraints; empty if it can.
  std::string cannot_implement(const Target& target, const Config& config) const;
  virtual jit::Program program(const gpu::Device& device, const Config& config) const = 0;
  // A config that runs every problem of this one's types, layout and epilogue, however its operands lie. By
  // default, the cost model's best.
  virtual Config general_config(const gpu::Device& device) const { return rank({device}, 1).front().config; }

  // For a config that can implement it. Empty if no cost model covers the config. By default it has only the
  // time that propose() gives, and a policy goes by that, the fields and the knobs.
  virtual Profile profile(const Target& target, const Config& config) const;
  // What is learnt on one problem carries over only to those of the same genre, such as "16-to-16-bit".
  virtual std::string genre() const { return "any"; }
  // False for a call's problem that `tune` could not state, on which no measurement bears.
  virtual bool is_tunable() const { return true; }

  // False if no library computes it.
  virtual bool has_baseline() const { return true; }
  // Operands, reference and baselines, for the referee.
  virtual std::unique_ptr<Trial> trial(Workbench& workbench) const = 0;
  // The file of the trial's own kernels, if it takes seconds to compile.
  virtual const char* slow_checks() const { return nullptr; }

 private:
  // For a config of this operation that runs on the GPU. A family without a cost model is taken at its word,
  // and its launch description decides. Null if there is no reason.
  virtual const char* why_infeasible(const Target& /*target*/, const Config& /*config*/) const {
    return nullptr;
  }
};

// Reads Problem::text(). Throws Cause::kBadInput.
ProblemPtr parse_problem(std::string_view text);

constexpr double kLeastLaunchUs = 1;

// The hardware limit: the time at the device's sustained rates, plus a launch.
double limit_us(const Problem& problem, const gpu::Device& device);

constexpr const char* kUnconstrainable = "this operation has neither an SM limit nor batch invariance";

// False if the objective has constraints, and the problem's operation has none.
bool can_be_constrained(const Problem& problem, const Objective& objective);

}  // namespace tilehound
