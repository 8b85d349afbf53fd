#include "listings.hpp"

#include <algorithm>

#include "base/format.hpp"
#include "db/database.hpp"
#include "search/history.hpp"

namespace tilehound::cli {
namespace {

using search::Report;
using search::Status;

constexpr size_t kLossesNamed = 10;

std::vector<Row> report_rows(const std::vector<Report>& reports, const Target& target) {
  std::vector<std::string> baselines;
  for (const Report& report : reports) collect_baseline_names(report.comparison, baselines);

  std::vector<Row> rows;
  for (const Report& report : reports) {
    Row& row = rows.emplace_back(entry_row(report.entry));
    row.emplace_back("config", known(report.config));
    append(row, comparison_row(report.comparison, baselines));
    append(row, {{"limit_us", limit_us(*report.entry.problem, target.device)},
                 {"predicted_us", known(report.predicted_us)}});
    append(row, target_row(target.objective, target.device.name));
    append(row, {{"kernel", known(report.config.empty() ? "" : choice_name(report.choice))},
                 {"status", status_name(report.status)},
                 {"reason", known(report.reason)}});
  }
  return rows;
}

// The config, with what a reader must know about it.
std::string last_cell(const Report& report) {
  std::string remark;
  if (report.status == Status::kFailed) {
    remark = "(failed: " + report.reason.substr(0, report.reason.find('\n')) + ")";
  } else if (report.status == Status::kNotReached) {
    remark = "(not reached)";
  } else if (report.status == Status::kMeasured && report.choice == search::Choice::kFirstChoice) {
    remark = "(not tuned)";
  }
  return short_config(report.config) + (report.config.empty() || remark.empty() ? "" : " ") + remark;
}

std::string limit_share(const Report& report, double us, const gpu::Device& device) {
  return us == 0 ? "-" : formatted("{:.0f}%", 100 * limit_us(*report.entry.problem, device) / us);
}

// "3 measured, 1 failed"
std::string status_counts(const std::vector<Report>& reports) {
  constexpr std::pair<Status, const char*> kPhrases[] = {
      {Status::kMeasured, "measured"}, {Status::kStored, "tuned earlier"},
      {Status::kReplayed, "replayed"}, {Status::kPredicted, "predicted"},
      {Status::kFailed, "failed"},     {Status::kNotReached, "not reached"}};
  std::vector<std::string> parts;
  for (const auto& [status, phrase] : kPhrases) {
    const auto count = std::ranges::count(reports, status, &Report::status);
    if (count > 0) parts.push_back(formatted("{} {}", count, phrase));
  }
  return join(parts, ", ");
}

std::string gain_text(const Report& report) {
  return formatted("{:.3f}x at {} ({})", speedup(report.comparison), report.entry.problem->label(),
                   best_baseline(report.comparison)->name);
}

void add_speedup_summary(const search::Summary& summary, const std::string& vendor,
                         std::vector<std::string>& lines) {
  const double share_won = static_cast<double>(summary.won) / static_cast<double>(summary.compared);
  lines.push_back(formatted("Speedup over the best baseline: {:.3f}x (geometric mean).", summary.speedup));
  lines.push_back(formatted("Won {} of {} ({:.0f}%), {} tied within noise, {} lost. Median noise {:.1f}%.",
                            summary.won, summary.compared, 100 * share_won, summary.tied, summary.lost.size(),
                            100 * summary.median_noise));
  lines.push_back(formatted("Worst: {}.", gain_text(*summary.worst)));
  if (summary.lost.empty()) return;

  lines.push_back(formatted("{} stays faster on {}:", vendor, summary.lost.size()));
  for (size_t i = 0; i < std::min(summary.lost.size(), kLossesNamed); ++i) {
    lines.push_back("  " + gain_text(*summary.lost[i]));
  }
  if (summary.lost.size() > kLossesNamed) {
    lines.push_back(formatted("  and {} more, by less", summary.lost.size() - kLossesNamed));
  }
}

}  // namespace

Row entry_row(const sources::Entry& entry) {
  Row row = fields_row(entry.problem->fields());
  row.emplace_back("calls", entry.calls);
  return row;
}

Row target_row(const Objective& objective, const std::string& gpu) {
  const bool has_gap = objective.mode == Mode::kServer;
  const int64_t sms = objective.constraints.sms;
  return {{"mode", std::string(to_string(objective.mode))},
          {"gap_us", has_gap ? Value(int64_t{objective.gap_us}) : Value()},
          {"gpu", gpu},
          {"sms", sms > 0 ? Value(sms) : Value()},
          {"batch_invariant", int64_t{objective.constraints.batch_invariant}},
          {"objective", to_string(objective)}};
}

std::string objective_text(const Objective& objective) {
  std::string text(to_string(objective.mode));
  if (objective.mode == Mode::kServer) text += formatted(" (gap {} us)", objective.gap_us);
  if (objective.constraints.any()) text += formatted(" ({})", describe(objective.constraints));
  if (const std::string more = reward_settings(objective); !more.empty()) text += formatted(" ({})", more);
  return text;
}

std::string short_config(const std::string& config) {
  const std::optional<Config> parsed = search::known_config(config);
  if (!parsed) return config;
  const std::string own = settings_of(*parsed);
  const std::string defaults = settings_of(default_config(*parsed->family));
  const std::vector<std::string_view> usual = split(defaults, ',');
  std::vector<std::string> changed;
  for (const std::string_view setting : split(own, ',')) {
    if (std::ranges::count(usual, setting) == 0) changed.emplace_back(setting);
  }
  return parsed->family->name + (changed.empty() ? "" : ":") + join(changed, ",");
}

std::string choice_name(search::Choice choice) {
  if (choice == search::Choice::kWinner) return "winner";
  return choice == search::Choice::kFirstChoice ? "first_choice" : "given";
}

std::string status_name(Status status) {
  constexpr std::array kNames = {"measured", "stored", "replayed",   "predicted",
                                 "verified", "failed", "not_reached"};
  static_assert(kNames.size() == static_cast<size_t>(Status::kNotReached) + 1);
  return kNames.at(static_cast<size_t>(status));
}

void collect_baseline_names(const Comparison& comparison, std::vector<std::string>& names) {
  for (const Baseline& baseline : comparison.baselines) {
    if (std::ranges::count(names, baseline.name) == 0) names.push_back(baseline.name);
  }
}

Row comparison_row(const Comparison& comparison, const std::vector<std::string>& baseline_names) {
  Row row{{"tilehound_us", known(comparison.us)}};
  for (const std::string& name : baseline_names) {
    const auto baseline = std::ranges::find(comparison.baselines, name, &Baseline::name);
    row.emplace_back(name + "_us", known(baseline == comparison.baselines.end() ? 0 : baseline->us));
  }
  row.emplace_back("speedup", known(speedup(comparison)));
  row.emplace_back("noise", comparison.us > 0 ? Value(comparison.noise) : Value());
  return row;
}

std::vector<Listing::Column> comparison_columns() {
  return {{"tilehound us", kRight}, {"baseline us", kRight}, {"baseline"}, {"speedup", kRight}};
}

std::vector<std::string> comparison_cells(const Comparison& comparison) {
  const Baseline* best = best_baseline(comparison);
  if (best == nullptr) return {microseconds_text(comparison.us), "-", "-", "-"};
  return {microseconds_text(comparison.us), microseconds_text(best->us), best->name,
          formatted("{:.3f}x", speedup(comparison))};
}

std::vector<const Operation*> operations_of(const std::vector<Report>& reports) {
  std::vector<const Operation*> operations;
  for (const Report& report : reports) {
    const Operation* operation = &report.entry.problem->operation();
    if (std::ranges::count(operations, operation) == 0) operations.push_back(operation);
  }
  return operations;
}

Versions versions_for(const std::vector<Report>& reports, const Versions& versions) {
  std::vector<std::string> vendors;
  for (const Report& report : reports) {
    const std::string vendor = tilehound::versions_for(*report.entry.problem, versions).vendor;
    if (!vendor.empty() && std::ranges::count(vendors, vendor) == 0) vendors.push_back(vendor);
  }
  return {versions.driver, versions.compiler, join(vendors, " / ")};
}

Listing measured_listing(const std::vector<Report>& reports, const Target& target,
                         const std::string& vendor) {
  Listing listing{.columns = comparison_columns(), .rows = report_rows(reports, target)};
  listing.columns.insert(listing.columns.begin(), {"problem"});
  listing.columns.insert(listing.columns.end(), {{"of limit", kRight}, {"config"}});
  for (const Report& report : reports) {
    std::vector<std::string>& line = listing.lines.emplace_back(comparison_cells(report.comparison));
    line.insert(line.begin(), report.entry.problem->label());
    line.insert(line.end(), {limit_share(report, report.comparison.us, target.device), last_cell(report)});
  }

  listing.summary.push_back(formatted("{}, mode {}: {}.", target.device.name,
                                      objective_text(target.objective), status_counts(reports)));
  const search::Summary summary = search::summarize(reports);
  if (summary.compared > 0) {
    add_speedup_summary(summary, vendor, listing.summary);
  } else if (db::is_replay(target.device.name)) {
    listing.summary.emplace_back("Every time is replayed from a table. Nothing was run or checked.");
  } else if (std::ranges::none_of(reports,
                                  [](const Report& one) { return one.entry.problem->has_baseline(); })) {
    listing.summary.emplace_back(
        "No library has a baseline for this, so compare it with the hardware's limit.");
  } else if (vendor.empty()) {
    listing.summary.emplace_back("No baseline is installed; `tilehound doctor` says how to get one.");
  }
  return listing;
}

Listing predicted_listing(const std::vector<Report>& reports, const Target& target) {
  Listing listing{
      .columns = {{"problem"}, {"predicted us", kRight}, {"predicted of limit", kRight}, {"config"}},
      .rows = report_rows(reports, target)};
  for (const Report& report : reports) {
    listing.lines.push_back({report.entry.problem->label(), microseconds_text(report.predicted_us),
                             limit_share(report, report.predicted_us, target.device), last_cell(report)});
  }
  listing.summary = {
      formatted("{}, mode {}: {}.", target.device.name, objective_text(target.objective),
                status_counts(reports)),
      "Every time is predicted by the cost model. Nothing was measured, and no winner was stored."};
  return listing;
}

}  // namespace tilehound::cli
