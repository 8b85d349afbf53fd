#include "ops/operation.hpp"

#include "ops/attention/operation.hpp"
#include "ops/attention_backward/operation.hpp"
#include "ops/cross_entropy/operation.hpp"
#include "ops/decode/operation.hpp"
#include "ops/gemm/operation.hpp"
#include "ops/moe/operation.hpp"
#include "ops/route/operation.hpp"
#include "ops/weight_gradient/operation.hpp"

namespace tilehound {
namespace {

// Never freed: calls may come while the process exits.
std::vector<const Operation*>& registry() {
  static auto& all = *new std::vector<const Operation*>{
      &gemm::kOperation,          &attention::kOperation,       &decode::kOperation,
      &moe::kOperation,           &route::kOperation,           &attention_backward::kOperation,
      &cross_entropy::kOperation, &weight_gradient::kOperation,
  };
  return all;
}

}  // namespace

void register_operation(const Operation& operation, const std::map<std::string, std::string>& kernel_files) {
  registry().push_back(&operation);
  jit::embedded_files().insert(kernel_files.begin(), kernel_files.end());
}

const std::vector<const Operation*>& operations() { return registry(); }

const Operation& find_operation(std::string_view name) {
  for (const Operation* operation : operations()) {
    if (operation->name == name) return *operation;
  }
  std::vector<std::string> names;
  for (const Operation* operation : operations()) names.emplace_back(operation->name);
  fail(Cause::kBadInput, "the operation is \"{}\"; expected {}", name, join(names, " or "));
}

Versions versions_for(const Problem& problem, Versions versions) {
  if (!problem.has_baseline()) return {versions.driver, versions.compiler, ""};
  try {
    if (const auto version = problem.operation().vendor_version) versions.vendor = version();
  } catch (const Error& error) {
    if (error.cause() != Cause::kUnavailable) throw;
    versions.vendor.clear();
  }
  return versions;
}

const Baseline* untuned_baseline(const Operation& operation, const Comparison& comparison) {
  if (operation.untuned_baselines.empty()) return best_baseline(comparison);
  for (const std::string_view name : operation.untuned_baselines) {
    const auto found = std::ranges::find(comparison.baselines, name, &Baseline::name);
    if (found != comparison.baselines.end()) return &*found;
  }
  return nullptr;
}

}  // namespace tilehound
