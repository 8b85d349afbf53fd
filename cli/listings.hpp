// Reports and comparisons, as they are printed.
#pragma once

#include <string>
#include <vector>

#include "ops/operation.hpp"
#include "output.hpp"
#include "search/report.hpp"

namespace tilehound::cli {

// The problem's fields, and `calls`.
Row entry_row(const sources::Entry& entry);

// `mode`, `gap_us` and `gpu`.
Row target_row(const Objective& objective, const std::string& gpu);

// "mixed", or "server (gap 5000 us)".
std::string objective_text(const Objective& objective);

// Only the knobs that differ from their defaults, as --config reads them. A config that this program cannot
// read stays whole.
std::string short_config(const std::string& config);

std::string choice_name(search::Choice choice);
std::string status_name(search::Status status);

// Adds those that `names` lacks, so that every row can have the same keys.
void collect_baseline_names(const Comparison& comparison, std::vector<std::string>& names);
// `tilehound_us`, `<baseline>_us` for each name, `speedup` and `noise`.
Row comparison_row(const Comparison& comparison, const std::vector<std::string>& baseline_names);
// Own time, the best baseline's time, its name, and the speedup.
std::vector<Listing::Column> comparison_columns();
std::vector<std::string> comparison_cells(const Comparison& comparison);

// Those of the reports' problems, each once.
std::vector<const Operation*> operations_of(const std::vector<search::Report>& reports);
// The referee's versions, with every library that has the reports' baselines as the vendor.
Versions versions_for(const std::vector<search::Report>& reports, const Versions& versions);

// What tune and bench end with. `vendor` is Versions::vendor.
Listing measured_listing(const std::vector<search::Report>& reports, const Target& target,
                         const std::string& vendor);
Listing predicted_listing(const std::vector<search::Report>& reports, const Target& target);

}  // namespace tilehound::cli
