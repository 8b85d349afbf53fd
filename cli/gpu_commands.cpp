// tune, bench and verify.
#include <algorithm>

#include "base/error.hpp"
#include "base/files.hpp"
#include "commands.hpp"
#include "console.hpp"
#include "gpu/driver.hpp"
#include "inputs.hpp"
#include "jit/compiler.hpp"
#include "jit/pool.hpp"
#include "listings.hpp"
#include "report_page.hpp"
#include "search/bench.hpp"
#include "search/replay.hpp"
#include "search/tune.hpp"

namespace tilehound::cli {
namespace {

using search::Report;
using search::Status;

// Prints the results, and on standard error whatever went wrong.
Exit conclude(const std::vector<Report>& reports, const Listing& listing, const Arguments& arguments) {
  clear_progress();
  print(listing, arguments.format);
  if (const std::string warning = jit::cache_warning(); !warning.empty()) note(warning);

  Exit status = Exit::kDone;
  for (const Report& report : reports) {
    if (report.status != Status::kFailed) continue;
    note(formatted("{}: {}", report.entry.problem->label(), report.reason));
    status = Exit::kFailed;
  }
  const auto unreached = std::ranges::count(reports, Status::kNotReached, &Report::status);
  if (interrupted()) {
    note(formatted("interrupted, with {} not reached", counted(unreached, "problem")));
    return Exit::kFailed;
  }
  if (unreached > 0)
    note(formatted("the budget ran out, with {} not reached", counted(unreached, "problem")));
  return status;
}

// `versions` is nothing if the times are predicted.
void write_report(const std::vector<Report>& reports, const sources::Workload& workload, const Target& target,
                  const std::optional<Versions>& versions, const Arguments& arguments) {
  if (arguments.report.empty()) return;
  PageContent content{reports, workload.unsupported, target, versions, arguments.command_line};
  content.warnings = workload.errors;
  std::ranges::copy(workload.warnings, std::back_inserter(content.warnings));
  if (workload.in_other_shards > 0)
    content.warnings.push_back(
        formatted("--shard leaves {} to other tasks", counted(workload.in_other_shards, "problem")));
  // With other sources beside it, the workload is not the trace's.
  if (arguments.sources.size() == 1) content.gpu_time = read_gpu_time(arguments.sources.front());
  write_file_atomically(arguments.report, report_page(content));
  note(formatted("the report is in {}", arguments.report.string()));
}

search::TuneOptions tune_options(const Arguments& arguments) {
  return {.objective = arguments.objective_or_default(),
          .candidates = arguments.candidates,
          .force = arguments.force,
          .budget = arguments.budget,
          .command = arguments.command_line,
          .families = load_families(arguments),
          .strategy = read_strategy(arguments.search),
          .total_candidates = arguments.search.total_candidates,
          .reward = arguments.search.reward.value_or(search::Reward{})};
}

std::vector<std::unique_ptr<referee::Referee>> start_referees(const Arguments& arguments) {
  std::vector<std::unique_ptr<referee::Referee>> referees;
  if (!arguments.search.replay.empty()) {
    referees.push_back(search::replay_referee(read_tables({arguments.search.replay})));
  } else if (arguments.search.devices.empty()) {
    referees.push_back(start_referee(arguments, "tune"));
  } else {
    int present = 0;
    gpu::check(gpu::driver().cuDeviceGetCount(&present), "counting the GPUs");
    for (const int device : parse_devices(arguments.search.devices, present)) {
      referees.push_back(referee::start_referee({.gpu = device, .warn = note}));
    }
  }
  return referees;
}

// How tune and bench end.
Exit conclude_timing(const std::vector<Report>& reports, const sources::Workload& workload,
                     const referee::Referee& referee, const Arguments& arguments,
                     const std::string& last_line = "") {
  const Target target{referee.device(), arguments.objective_or_default()};
  const Versions versions = versions_for(reports, referee.versions());
  Listing listing = measured_listing(reports, target, versions.vendor);
  const std::optional<search::Reward>& reward = arguments.search.reward;
  if (const std::optional<double> gain = reward ? overall_speedup(*reward, reports) : std::nullopt) {
    const bool worst = reward->aggregate == search::Aggregate::kWorst;
    listing.summary.push_back(formatted("By the reward, the {}: {:.3f}x.",
                                        worst ? "worst speedup" : "speedup of the weighted time", *gain));
  }
  if (!last_line.empty()) listing.summary.push_back(last_line);
  const Exit status = conclude(reports, listing, arguments);
  write_report(reports, workload, target, versions, arguments);
  return status;
}

// Also refuses a database that tuning would refuse, when there is no GPU to tune on.
void repair_database(const Arguments& arguments) {
  std::vector<db::Winner> damaged;
  if (const auto database = open_existing(arguments)) damaged = database->damaged_winners();
  if (damaged.empty()) return;
  db::Database database(arguments.database, db::Database::Access::kWrite);
  for (const db::Winner& winner : damaged) {
    const char* outcome =
        search::repair(winner, database)
            ? "it was compiled again"
            : "it cannot be compiled again here, so the problem has no winner until it is tuned";
    note(formatted("the kernel for {} on {}, mode {}, was damaged; {}", winner.key.problem, winner.key.gpu,
                   winner.key.objective, outcome));
  }
}

Exit tune_without_gpu(const sources::Workload& workload, const search::TuneOptions& options,
                      const Arguments& arguments) {
  const Target target{device_to_predict_for(arguments), options.objective};
  note(formatted("no GPU ({}); ranking and compiling kernels for {}, with predicted times", why_no_gpu(),
                 target.device.name));

  jit::CompilePool pool(arguments.jobs);
  const std::vector<Report> reports =
      search::predict(workload.entries, options, target.device, console_host("compiling", &pool));
  const Exit status = conclude(reports, predicted_listing(reports, target), arguments);
  write_report(reports, workload, target, std::nullopt, arguments);
  return status;
}

Exit tune_with_referees(const sources::Workload& workload, const search::TuneOptions& options,
                        const Arguments& arguments) {
  const bool replay = !arguments.search.replay.empty();
  if (!arguments.gpu.empty()) {
    note(formatted("the times are {}, so --gpu ({}) has no effect",
                   replay ? "a table's" : "this machine's GPU's", gpu::named_device(arguments.gpu).name));
  }
  const auto owned = start_referees(arguments);
  const auto referees = mapped(owned, [](const auto& each) { return each.get(); });
  // The usual database is the one that is served from.
  const bool stored = !replay || arguments.database_given;
  db::Database database =
      stored ? db::Database(arguments.database, db::Database::Access::kWrite) : db::Database();

  jit::CompilePool pool(arguments.jobs);
  search::Host host = console_host("tuning", &pool);
  if (replay) search::skip_compiling(host);
  const std::vector<Report> reports = search::tune(workload.entries, options, referees, database, host);
  return conclude_timing(reports, workload, *referees[0], arguments,
                         stored ? formatted("The results are in {}.", arguments.database.string())
                                : "Nothing was stored; --db FILE keeps a replay's results.");
}

// The first reports are of `winners`. The rest are of problems that have none.
Listing verified_listing(const std::vector<Report>& reports, const std::vector<db::Winner>& winners,
                         const std::string& gpu) {
  Listing listing{.columns = {{"problem"}, {"mode"}, {"status"}, {"config"}}};
  for (size_t i = 0; i < reports.size(); ++i) {
    const Report& report = reports[i];
    Row& row = listing.rows.emplace_back(fields_row(report.entry.problem->fields()));
    row.emplace_back("config", known(report.config));
    std::string mode = "-";
    if (i < winners.size()) {
      const Objective objective = parse_objective(winners[i].key.objective);
      mode = objective_text(objective);
      append(row, target_row(objective, gpu));
    }
    append(row, {{"status", status_name(report.status)}, {"reason", known(report.reason)}});
    listing.lines.push_back(
        {report.entry.problem->label(), mode, status_name(report.status), short_config(report.config)});
  }
  listing.summary.push_back(formatted("{}: {} of {} passed every check.", gpu,
                                      std::ranges::count(reports, Status::kVerified, &Report::status),
                                      counted(winners.size(), "winner")));
  return listing;
}

}  // namespace

Exit tune_command(const Arguments& arguments, const sources::Workload& workload) {
  const search::TuneOptions options = tune_options(arguments);
  if (arguments.search.replay.empty()) {
    jit::compiler_version();  // A missing compiler is one error, not one for each problem.
    repair_database(arguments);
    if (!gpu::gpu_present()) return tune_without_gpu(workload, options, arguments);
  }
  return tune_with_referees(workload, options, arguments);
}

Exit bench_command(const Arguments& arguments, const sources::Workload& workload) {
  const FamilySet families = load_families(arguments);  // A config may be of one of them.
  const search::BenchOptions options{.objective = arguments.objective_or_default(),
                                     .configs = mapped(arguments.configs, parse_config),
                                     .families = families,
                                     .strategy = read_strategy(arguments.search)};
  const auto database = options.configs.empty() ? open_existing(arguments) : nullptr;
  const auto referee = start_referee(arguments, "bench");

  jit::CompilePool pool(arguments.jobs);
  const std::vector<Report> reports =
      search::bench(workload.entries, options, *referee, database.get(), console_host("measuring", &pool));
  return conclude_timing(reports, workload, *referee, arguments);
}

Exit verify_command(const Arguments& arguments, const sources::Workload& workload) {
  const auto database = open_existing(arguments);
  const FamilySet families = load_families(arguments);
  const auto referee = start_referee(arguments, "verify");
  const std::string gpu = referee->device().name;

  std::vector<db::Winner> winners = selected_winners(database.get(), workload, arguments);
  std::erase_if(winners, [&](const db::Winner& winner) {
    return winner.key.gpu != gpu || !search::admits(families, winner.config);
  });
  if (winners.empty()) {
    fail(Cause::kUnavailable, "{} has no such winner for {}; run `tilehound tune` first",
         arguments.database.string(), gpu);
  }

  std::vector<Report> reports = search::verify(winners, *referee, *database, console_host("verifying"));
  for (const sources::Entry& entry : without_winner(workload, winners)) {
    reports.push_back(
        {.entry = entry, .status = Status::kFailed, .reason = "no winner is stored; tune it first"});
  }
  return conclude(reports, verified_listing(reports, winners, gpu), arguments);
}

}  // namespace tilehound::cli
