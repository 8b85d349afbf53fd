// The register of operations: the only place outside an operation's folder that names it.
#include "ops/problem.hpp"

#include <algorithm>

#include "ops/attention/problem.hpp"
#include "ops/fields.hpp"
#include "ops/gemm/problem.hpp"

namespace tilehound {

ProblemPtr parse_problem(std::string_view text) {
  const Record record = parse_record(text);
  if (record.name == "gemm") return gemm::parse_fields(record.rest);
  if (record.name == "attention") return attention::parse_fields(record.rest);
  fail(Cause::kBadInput, "the operation is \"{}\"; expected gemm or attention", record.name);
}

double limit_us(const Problem& problem, const gpu::Device& device) {
  constexpr double kLaunchUs = 1;
  return kLaunchUs + 1e6 * std::max(problem.flops() / problem.relative_rate(device) / device.sustained_flops,
                                    problem.bytes() / device.sustained_bandwidth);
}

}  // namespace tilehound
