// db list, db merge and db export.
#include <algorithm>
#include <map>
#include <set>

#include "base/error.hpp"
#include "commands.hpp"
#include "console.hpp"
#include "inputs.hpp"
#include "jit/pool.hpp"
#include "listings.hpp"

namespace tilehound::cli {
namespace {

bool is_replayed(const db::Winner& winner) { return db::is_replay(winner.key.gpu); }

const char* status_of(const db::Winner& winner) { return is_replayed(winner) ? "replayed" : "measured"; }

Row stored_target_row(const db::Winner& winner) {
  return target_row(parse_objective(winner.key.objective), winner.key.gpu);
}

std::string stored_target_text(const db::Winner& winner) {
  return formatted("{}, mode {}{}", winner.key.gpu, objective_text(parse_objective(winner.key.objective)),
                   is_replayed(winner) ? " (replayed, not measured)" : "");
}

Listing winners_listing(const std::vector<db::Winner>& winners) {
  std::vector<std::string> baselines;
  for (const db::Winner& winner : winners) collect_baseline_names(winner.comparison, baselines);

  Listing listing{.columns = comparison_columns()};
  listing.columns.insert(listing.columns.begin(), {"problem"});
  listing.columns.push_back({"config"});
  std::map<std::string, std::vector<std::vector<std::string>>> lines_by_target;
  for (const db::Winner& winner : winners) {
    const ProblemPtr problem = parse_problem(winner.key.problem);
    std::vector<std::string>& line =
        lines_by_target[stored_target_text(winner)].emplace_back(comparison_cells(winner.comparison));
    line.insert(line.begin(), problem->label());
    line.push_back(short_config(winner.config));

    Row& row = listing.rows.emplace_back(fields_row(problem->fields()));
    row.emplace_back("config", winner.config);
    append(row, comparison_row(winner.comparison, baselines));
    append(row, stored_target_row(winner));
    const Versions& versions = winner.provenance.versions;
    append(row, {{"candidates", int64_t{winner.candidates}},
                 {"source_hash", winner.source_hash},
                 {"driver", versions.driver},
                 {"compiler", versions.compiler},
                 {"vendor", known(versions.vendor)},
                 {"command", known(winner.provenance.command)},
                 {"status", status_of(winner)}});
  }
  for (const auto& [target, lines] : lines_by_target) {
    listing.lines.push_back({target + ":"});
    listing.lines.insert(listing.lines.end(), lines.begin(), lines.end());
  }
  return listing;
}

// Those of each winner's problem, GPU, objective and versions.
void print_measurements(const db::Database& database, const std::vector<db::Winner>& winners, Format format) {
  const Parts parts = [&](const auto& take) {
    for (const db::Winner& winner : winners) {
      const ProblemPtr problem = parse_problem(winner.key.problem);
      take({.lines = {{formatted("{} on {}:", problem->label(), stored_target_text(winner))}}});
      Row common = fields_row(problem->fields());
      append(common, stored_target_row(winner));
      common.emplace_back("problem", winner.key.problem);
      for (const auto& [config, source_hash, verdict] :
           database.measurements(winner.key, winner.provenance.versions)) {
        const std::string outcome(to_string(verdict.outcome));
        Listing part;
        if (format == Format::kTable) {
          part.lines.push_back({outcome, microseconds_text(verdict.us), short_config(config)});
        } else {
          append(part.rows.emplace_back(common), {{"config", config},
                                                  {"outcome", outcome},
                                                  {"us", known(verdict.us)},
                                                  {"source_hash", source_hash},
                                                  {"reason", known(verdict.reason)},
                                                  {"status", status_of(winner)}});
        }
        take(part);
      }
    }
  };
  print({{"outcome"}, {"us", kRight}, {"config"}}, parts, format);
}

// A pack has one objective. Of several, the default one is kept, as the other commands would assume.
void keep_one_objective(std::vector<db::Winner>& winners, const Arguments& arguments) {
  std::set<std::string> stored;
  for (const db::Winner& winner : winners) stored.insert(winner.key.objective);
  if (stored.size() <= 1) return;

  const std::string wanted = to_string(arguments.objective_or_default());
  const std::string choices = join(stored, ", ");
  if (!stored.contains(wanted)) {
    fail(Cause::kBadInput,
         "a pack holds one mode, and there are winners for {}; choose with --mode, --gap, --sms and "
         "--batch-invariant, or with --reward",
         choices);
  }
  note(formatted("there are winners for {}; exporting those for {}", choices, wanted));
  std::erase_if(winners, [&](const db::Winner& winner) { return winner.key.objective != wanted; });
}

std::optional<gpu::Device> device_to_compile_for(const std::string& name) {
  if (std::optional<gpu::Device> device = gpu::device_called(name)) return device;
  note(
      formatted("the pack gets no general kernels for \"{}\", so it serves only tuned calls there; to have "
                "them, export on a machine whose first GPU is one",
                name));
  return std::nullopt;
}

// One for each distinct program and GPU.
std::vector<db::GeneralKernel> general_kernels(const std::vector<db::Winner>& winners, int jobs) {
  jit::CompilePool pool(jobs);
  std::map<std::string, std::optional<gpu::Device>> devices;
  std::set<std::pair<std::string, std::string>> seen;
  std::vector<db::GeneralKernel> kernels;
  std::vector<search::PendingCubin> pending;
  for (const db::Winner& winner : winners) {
    if (!devices.contains(winner.key.gpu)) devices[winner.key.gpu] = device_to_compile_for(winner.key.gpu);
    const std::optional<gpu::Device>& device = devices[winner.key.gpu];
    if (!device) continue;
    const ProblemPtr problem = parse_problem(winner.key.problem);
    const Config config = problem->general_config(*device);
    const jit::Program program = problem->program(*device, config);
    if (!seen.emplace(winner.key.gpu, program.source).second) continue;
    kernels.push_back({.key = winner.key, .config = to_string(config)});
    pending.push_back(pool.submit(program));
  }
  for (size_t i = 0; i < kernels.size(); ++i) kernels[i].cubin = pending[i].get();
  return kernels;
}

}  // namespace

Exit list_command(const Arguments& arguments) {
  const sources::Workload workload = read_workload(arguments);
  const auto database = open_existing(arguments);
  std::vector<db::Winner> winners = selected_winners(database.get(), workload, arguments);
  if (!database) {
    note(formatted("there is no database at {}; `tilehound tune` creates it", arguments.database.string()));
  } else if (winners.empty() || (arguments.measurements && database->is_pack())) {
    note(formatted("{} has nothing to list", arguments.database.string()));
    winners.clear();
  }
  if (arguments.measurements && !winners.empty()) {
    print_measurements(*database, winners, arguments.format);
  } else {
    print(winners_listing(winners), arguments.format);
  }
  return exit_status(workload, Exit::kDone);
}

Exit merge_command(const Arguments& arguments) {
  using Contents = db::Database::Contents;
  // Every file is checked before anything is written.
  std::map<Contents, std::string> examples;
  for (const std::string& file : arguments.search.files) {
    const db::Database source(file, db::Database::Access::kRead);
    source.check_cubins();
    examples[source.contents()] = file;
    if (source.contents() == Contents::kMeasured && std::ranges::any_of(source.winners(), is_replayed))
      note(formatted("{} has replayed results among its measured ones; they are not merged", file));
  }
  if (examples.contains(Contents::kMeasured) && examples.contains(Contents::kReplayed)) {
    fail(Cause::kBadInput,
         "{} holds measured results and {} replayed ones, which never mix; merge them apart",
         examples[Contents::kMeasured], examples[Contents::kReplayed]);
  }
  db::Database database(arguments.database, db::Database::Access::kWrite);

  Listing listing{.columns = {{"file"}, {"new measurements", kRight}, {"new winners", kRight}}};
  for (const std::string& file : arguments.search.files) {
    const auto [measurements, winners] = database.merge(db::Database(file, db::Database::Access::kRead));
    listing.lines.push_back({file, std::to_string(measurements), std::to_string(winners)});
    listing.rows.push_back({{"file", file},
                            {"measurements", static_cast<int64_t>(measurements)},
                            {"winners", static_cast<int64_t>(winners)}});
  }
  listing.summary = {formatted("{} has {}.", arguments.database.string(), winner_count_text(database))};
  print(listing, arguments.format);
  return Exit::kDone;
}

Exit export_command(const Arguments& arguments, const sources::Workload& workload) {
  const auto database = open_existing(arguments);
  std::vector<db::Winner> winners = selected_winners(database.get(), workload, arguments);
  if (const size_t count = std::erase_if(winners, is_replayed))
    note(formatted("leaving out {}: a replay makes no kernel", counted(count, "replayed winner")));
  if (winners.empty()) {
    fail(Cause::kUnavailable, "{} has no such winner to export; run `tilehound tune` first",
         arguments.database.string());
  }
  keep_one_objective(winners, arguments);
  for (const sources::Entry& entry : without_winner(workload, winners)) {
    note(formatted("{} has no winner, so the pack has none for it", entry.problem->label()));
  }

  const std::vector<db::GeneralKernel> general = general_kernels(winners, arguments.jobs);
  database->export_pack(arguments.pack, winners, general);

  Listing listing{.rows = winners_listing(winners).rows};
  listing.summary = {formatted(
      "Wrote {}: {} for mode {}, and {}.", arguments.pack.string(), counted(winners.size(), "winner"),
      objective_text(parse_objective(winners[0].key.objective)), counted(general.size(), "general kernel"))};
  print(listing, arguments.format);
  return Exit::kDone;
}

}  // namespace tilehound::cli
