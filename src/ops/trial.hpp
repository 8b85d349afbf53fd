// What the referee needs of an operation: operands, calls to time, baselines and checks.
#pragma once

#include <functional>
#include <string>
#include <tuple>
#include <vector>

#include "check/workbench.h"
#include "jit/program.hpp"
#include "ops/objective.hpp"

namespace tilehound {

class Workbench;

// Enqueues one call, on operand set `set`, on the workbench's stream. Valid as long as its Trial.
using TimedCall = std::function<void(int set)>;

struct VendorCall {
  TimedCall call;
  std::string recipe;  // As in Baseline. Calls with the same recipe, if it is not empty, are the same call.
};

// A baseline is the fastest of its choices.
struct BaselineChoices {
  std::string name;
  std::vector<VendorCall> choices;
};

// Each starts from an output and scratch full of NaN. All but the last also watch guard bands and inputs.
enum class Check {
  kExact,         // Small integers: every element is the exact sum, rounded once.
  kRandom,        // Normal inputs against an FP64 reference.
  kCancellation,  // Large partial sums that cancel later.
  kExtremes,      // Values at the ends of their range, and NaN wherever no result may depend on it.
  kNewValues,     // New values at the addresses of operand set 0.
  kLateWriter,    // The same, written by a kernel that lets its dependents start long before it writes.
};

// One problem on the workbench. Making one throws Cause::kOutOfMemory if its operands do not fit. Trials
// share the workbench's arena, so whatever one of them does spoils the operands of all.
class Trial {
 public:
  virtual ~Trial() = default;

  // Holds kernels and baselines to `constraints`, before any other member is used.
  virtual void constrain(const Constraints& /*constraints*/) {}

  // Loads the kernel, and says why it cannot take this problem; empty if it can. Other members take only
  // kernels that can run.
  virtual std::string cannot_run(const jit::Cubin& kernel) = 0;

  // What a call costs besides time. The error is left at 0.
  virtual Usage usage(const jit::Cubin& kernel) = 0;

  // Fills `sets` separate sets of operands with normal values. Needed before timing, and again after a check.
  virtual void fill_operands(int sets) = 0;

  virtual TimedCall call(const jit::Cubin& kernel) = 0;

  // The outputs of a call on one of those sets, for a test of whether its bits repeat. It does not read them.
  virtual std::vector<check::Span> outputs(int /*set*/) const { return {}; }

  // Those that can do this problem; none without the vendor's libraries. Every choice has run once on operand
  // set 0, so it has nothing left to load.
  virtual std::vector<BaselineChoices> baselines() = 0;

  // What the kernel got wrong; empty if it passed.
  virtual std::string check(Check check, const jit::Cubin& kernel) = 0;
};

// An operand's address, sizes and strides, the last in elements of the problem's type.
using TensorView = std::tuple<uint64_t, std::vector<int64_t>, std::vector<int64_t>>;
// The inputs as PyTorch's function for the operation takes them, and then the output.
using TensorViews = std::vector<TensorView>;
using TensorCall = std::function<void(const TensorViews&)>;  // Enqueues one call on the workbench's stream.

// Also examines a framework's function, which takes only tensors: no scale, beta, formula, groups or lengths.
class TensorTrial : public Trial {
 public:
  virtual TensorViews tensors(int set) const = 0;

  using Trial::check;
  // Passes without a call if the check needs more than tensors.
  virtual std::string check(Check check, const TensorCall& call) = 0;
};

}  // namespace tilehound
