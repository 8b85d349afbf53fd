// shapes and plan, which run nothing.
#include <algorithm>

#include "base/error.hpp"
#include "base/format.hpp"
#include "commands.hpp"
#include "console.hpp"
#include "inputs.hpp"
#include "listings.hpp"

namespace tilehound::cli {

Exit shapes_command(const Arguments& arguments) {
  const sources::Workload workload = read_workload(arguments);
  Listing listing{.columns = {{"problem"}, {"calls", kRight}}};
  const bool has_layers =
      std::ranges::any_of(workload.entries, [](const auto& entry) { return !entry.layers.empty(); });
  if (has_layers) listing.columns.push_back({"layers"});
  for (const sources::Entry& entry : workload.entries) {
    listing.lines.push_back({entry.problem->label(), std::to_string(entry.calls)});
    if (has_layers) listing.lines.back().push_back(join(entry.layers, ", "));
    listing.rows.push_back(entry_row(entry));
  }
  // The CSV is itself a source, so it holds only what can be run.
  if (arguments.format == Format::kJson) {
    for (const sources::Unsupported& problem : workload.unsupported) {
      append(listing.rows.emplace_back(fields_row(problem.fields)),
             {{"calls", problem.calls}, {"unsupported", problem.reason}});
    }
  }
  print(listing, arguments.format);
  return exit_status(workload, Exit::kDone);
}

Exit plan_command(const Arguments& arguments, const sources::Workload& workload) {
  const FamilySet families = load_families(arguments);
  const search::Strategy strategy = read_strategy(arguments.search);
  const Target target{device_to_predict_for(arguments), arguments.objective_or_default()};

  Listing listing{.columns = {{"rank", kRight}, {"us", kRight}, {"config"}},
                  .summary = {formatted("Times are predicted for {}, mode {}.", target.device.name,
                                        objective_text(target.objective))}};
  Exit status = Exit::kDone;
  for (const sources::Entry& entry : workload.entries) {
    std::vector<Candidate> ranked;
    try {
      if (!can_be_constrained(*entry.problem, target.objective))
        throw Error(Cause::kBadInput, kUnconstrainable);
      ranked = search::first_guesses(strategy, families, *entry.problem, target, arguments.top);
    } catch (const Error& error) {
      note(formatted("{}: {}", entry.problem->label(), error.what()));
      status = std::max(status, exit_status(error));
      continue;
    }
    const double limit = limit_us(*entry.problem, target.device);
    listing.lines.push_back(
        {formatted("{} (limit {} us)", entry.problem->label(), microseconds_text(limit))});
    int64_t rank = 0;
    for (const Candidate& candidate : ranked) {
      const std::string config = to_string(candidate.config);
      ++rank;
      listing.lines.push_back(
          {std::to_string(rank), microseconds_text(candidate.predicted_us), short_config(config)});
      Row& row = listing.rows.emplace_back(entry_row(entry));
      append(row, {{"rank", rank},
                   {"config", config},
                   {"predicted_us", known(candidate.predicted_us)},
                   {"limit_us", limit}});
      append(row, target_row(target.objective, target.device.name));
    }
  }
  print(listing.rows.empty() ? Listing{} : listing, arguments.format);
  return status;
}

}  // namespace tilehound::cli
