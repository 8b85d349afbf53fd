// The report's sums.
#include <algorithm>
#include <set>

#include "report_page.hpp"

namespace tilehound::cli {
namespace {

using search::Report;
using sources::Pass;

struct Term {
  const Report* report;
  int64_t calls;
};

using Terms = std::vector<Term>;

// `bench` may time several kernels for a problem. The fastest stands for it.
Terms terms_of(const std::vector<Report>& reports) {
  Terms terms;
  for (const Report& report : reports) {
    if (terms.empty() || terms.back().report->entry.problem != report.entry.problem) {
      terms.push_back({&report, report.entry.calls});
    } else if (const double best = own_us(*terms.back().report);
               best == 0 || (own_us(report) > 0 && own_us(report) < best)) {
      terms.back().report = &report;
    }
  }
  return terms;
}

Total sum_of(const Terms& terms) {
  const auto has_baseline = [](const Term& term) { return speedup(term.report->comparison) > 0; };
  const bool compares = std::ranges::any_of(terms, has_baseline);
  Total total{.problems = terms.size()};
  for (const Term& term : terms) {
    const Operation* operation = &term.report->entry.problem->operation();
    if (std::ranges::count(total.operations, operation) == 0) total.operations.push_back(operation);
    if (compares ? !has_baseline(term) : own_us(*term.report) == 0) continue;
    const auto calls = static_cast<double>(term.calls);
    ++total.summed;
    total.own_us += calls * own_us(*term.report);
    if (compares) total.baseline_us += calls * best_baseline(term.report->comparison)->us;
  }
  return total;
}

// Empty unless each token count has the same several problems.
std::map<Pass, Terms> as_sweep(const Terms& terms) {
  std::map<Pass, Terms> passes;
  std::set<uint64_t> series;
  for (const Term& term : terms) {
    const Signature signature = term.report->entry.problem->signature();
    passes[{signature.tokens}].push_back(term);
    series.insert(signature.series);
  }
  const bool is_sweep = series.size() > 1 && series.size() * passes.size() == terms.size() &&
                        sum_of(terms).operations.size() == 1;
  return is_sweep ? passes : std::map<Pass, Terms>();
}

std::map<Pass, Terms> as_passes(const Terms& terms) {
  std::map<Pass, Terms> passes;
  for (const Term& term : terms) {
    if (term.report->entry.calls_by_pass.empty()) passes[{}].push_back(term);
    for (const auto& [pass, calls] : term.report->entry.calls_by_pass)
      passes[pass].push_back({term.report, calls});
  }
  // What runs at any context is a part of the pass at each.
  std::set<Pass> parts;
  for (auto& [pass, own] : passes) {
    const auto part = passes.find({pass.tokens});
    if (pass.context == 0 || pass.stands_in || part == passes.end()) continue;
    own.insert(own.begin(), part->second.begin(), part->second.end());
    parts.insert(part->first);
  }
  for (const Pass& part : parts) passes.erase(part);
  return passes;
}

}  // namespace

bool has_passes(const std::vector<Report>& reports) {
  return std::ranges::any_of(reports,
                             [](const Report& report) { return !report.entry.calls_by_pass.empty(); });
}

Total workload_total(const std::vector<Report>& reports) { return sum_of(terms_of(reports)); }

std::map<Pass, Total> totals_by_pass(const std::vector<Report>& reports) {
  std::map<Pass, Total> totals;
  for (const auto& [pass, terms] : (has_passes(reports) ? as_passes : as_sweep)(terms_of(reports)))
    totals[pass] = sum_of(terms);
  return totals;
}

}  // namespace tilehound::cli
