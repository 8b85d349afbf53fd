// What an operation gives the rest of tilehound, and the registry of operations.
#pragma once

#include <functional>
#include <map>
#include <span>
#include <string>
#include <string_view>

#include "ops/call.hpp"
#include "ops/fields.hpp"
#include "ops/result.hpp"
#include "ops/solution.hpp"

namespace tilehound {

class Guide;

// A named list of problems. Published figures refer to it, so its contents never change.
struct Suite {
  std::string_view name;
  std::vector<ProblemPtr> (*problems)();
};

// Makes the vendor's call that a Baseline's recipe describes, for the library of that version. Null if it
// would not keep the operation's promises. Throws if the library cannot be used.
using VendorFactory = std::function<std::unique_ptr<VendorSolution>(
    const Problem& problem, std::string_view recipe, std::string_view version)>;

struct Operation {
  std::string_view name;       // Begins a problem's text, and is its families' "operation".
  std::string_view title;      // As within a sentence.
  std::string_view legend;     // A sentence on how to read Problem::label().
  std::string_view baselines;  // Ends the sentence "The baseline is".
  std::string_view tokens;     // What messages call Problem::tokens().

  std::span<const Field> fields;
  std::span<const char* const> operands;  // The names of a call's Pointers.
  bool has_constraints = false;
  bool needs_scratch = false;  // None of its kernels does without.

  // Throws Cause::kBadInput.
  ProblemPtr (*make_problem)(const FieldValues& given);
  // From its struct of the C API.
  std::unique_ptr<Call> (*read_call)(const void* args);
  // `config` is the text of the one that the cubin was compiled from. Throws Cause::kCompile.
  std::unique_ptr<Solution> (*read_solution)(const jit::CubinPtr& cubin, std::string_view config);

  // The rest are optional.
  std::span<const Suite> suites;
  const Guide& (*guide)() = nullptr;
  std::string (*vendor_version)() = nullptr;  // If not cuBLAS's. May throw Cause::kUnavailable.
  VendorFactory (*open_vendor)() = nullptr;   // In the current context.
  // What a program gets without tuning: the first of these that was measured. With none, the best baseline.
  std::span<const char* const> untuned_baselines;
};

// A program may add operations of its own, before it first uses any. `kernel_files` are what would lie under
// kernels/.
void register_operation(const Operation& operation,
                        const std::map<std::string, std::string>& kernel_files = {});

const std::vector<const Operation*>& operations();

// Throws Cause::kBadInput.
const Operation& find_operation(std::string_view name);

// The referee's versions, with the library that has this problem's baselines as the vendor.
Versions versions_for(const Problem& problem, Versions versions);

// What a program gets without tuning. Null if it was not timed.
const Baseline* untuned_baseline(const Operation& operation, const Comparison& comparison);

}  // namespace tilehound
