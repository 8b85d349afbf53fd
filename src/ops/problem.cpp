#include "ops/problem.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "ops/operation.hpp"

namespace tilehound {

std::string Problem::text() const {
  std::vector<std::string> assignments;
  for (const Value& field : fields()) {
    const auto assign = [&](const auto& value) { return formatted("{}={}", field.first, value); };
    if (field.first != "op") assignments.push_back(std::visit(assign, field.second));
  }
  return formatted("{}:{}", operation().name, join(assignments, ","));
}

std::vector<Candidate> Problem::rank(const Target& target, size_t count) const {
  std::vector<Candidate> ranked = propose(target, count);
  if (ranked.empty() && count > 0) {
    if (!target.objective.constraints.any())
      fail(Cause::kUnavailable, "no kernel for these sizes fits on {}", target.device.name);
    fail(Cause::kBadInput, "no kernel for {} on {} keeps the constraints ({})", label(), target.device.name,
         describe(target.objective.constraints));
  }
  return ranked;
}

std::vector<Candidate> Problem::neighbours(const Target& target, const Config& config) const {
  std::vector<Candidate> found;
  for (size_t knob = 0; knob < config.values.size(); ++knob) {
    for (Config next = config; const int value : config.family->knobs[knob].values) {
      next.values[knob] = value;
      if (next == config || !cannot_implement(target, next).empty()) continue;
      if (const double us = profile(target, next).predicted_us; us > 0) found.push_back({next, us});
    }
  }
  std::ranges::stable_sort(found, {}, &Candidate::predicted_us);
  return found;
}

Profile Problem::profile(const Target& target, const Config& config) const {
  const std::vector<Candidate> all = propose(target, SIZE_MAX);
  const auto found = std::ranges::find(all, config, &Candidate::config);
  return {.predicted_us = found == all.end() ? 0 : found->predicted_us};
}

std::string Problem::cannot_implement(const Target& target, const Config& config) const {
  const Family& family = *config.family;
  if (family.operation != operation().name)
    return formatted("{} is a family for {}", family.name, family.operation);
  if (!runs_on(family, target.device.compute))
    return formatted("{} does not run on {}", family.name, target.device.name);
  if (const char* reason = why_infeasible(target, config)) return reason;
  return can_be_constrained(*this, target.objective) ? "" : kUnconstrainable;
}

bool can_be_constrained(const Problem& problem, const Objective& objective) {
  return problem.operation().has_constraints || !objective.constraints.any();
}

ProblemPtr parse_problem(std::string_view text) {
  const Record record = parse_record(text);
  const Operation& operation = find_operation(record.name);
  return operation.make_problem(FieldValues(operation.name, operation.fields, record.rest));
}

double limit_us(const Problem& problem, const gpu::Device& device) {
  return kLeastLaunchUs +
         1e6 * std::max(problem.flops() / problem.relative_rate(device) / device.sustained_flops,
                        problem.bytes() / device.sustained_bandwidth);
}

}  // namespace tilehound
