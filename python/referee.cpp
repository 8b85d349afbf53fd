// The referee for Python's callables, in Python's own process. tilehound/_referee.pyi describes it.
#include <nanobind/stl/function.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "ops/operation.hpp"
#include "ops/workbench.hpp"
#include "referee/session.hpp"

namespace tilehound::python {
namespace {

namespace nb = nanobind;

ProblemPtr problem_of(const nb::dict& row) {
  const Operation& operation = find_operation(nb::str(row["op"]).c_str());
  std::vector<std::string> assignments;
  for (const Field& field : operation.fields) {
    const nb::str value(row.get(std::string(field.name).c_str(), nb::str("")));
    if (nb::len(value) > 0) assignments.push_back(formatted("{}={}", field.name, value.c_str()));
  }
  return operation.make_problem(FieldValues(operation.name, operation.fields, join(assignments, ",")));
}

nb::tuple judge(const nb::dict& row, const std::string& mode, int ordinal, uintptr_t stream,
                nb::handle host) {
  const ProblemPtr problem = problem_of(row);
  const auto arena = [&](double bytes) {
    return reinterpret_cast<std::byte*>(nb::cast<uintptr_t>(host.attr("reserve")(bytes)));
  };
  Workbench workbench(ordinal, Loan{reinterpret_cast<CUstream>(stream), arena});
  referee::Track track{.workbench = workbench,
                       .capture = nb::cast<decltype(track.capture)>(host.attr("capture"))};
  const referee::Callable callable{nb::cast<TensorCall>(host.attr("run")),
                                   nb::cast<decltype(callable.timed_calls)>(host.attr("timed_calls")),
                                   nb::cast<TensorCall>(host.attr("copy_timed_result"))};
  Comparison comparison;
  double error = 0;
  const Verdict verdict =
      referee::Session(track, problem, {.mode = parse_mode(mode)}).judge(callable, comparison, error);
  if (verdict.outcome != Outcome::kTimed)
    return nb::make_tuple("failed", formatted("{}: {}", to_string(verdict.outcome), verdict.reason));
  return nb::make_tuple("measured", nb::none(), comparison.us, best_baseline(comparison)->us,
                        speedup(comparison), comparison.noise, error);
}

}  // namespace

NB_MODULE(_referee, module) { module.def("judge", judge); }

}  // namespace tilehound::python
