#include "report_page.hpp"

#include <algorithm>
#include <cctype>
#include <cmath>
#include <set>

#include "base/format.hpp"
#include "db/database.hpp"
#include "listings.hpp"
#include "report_assets.hpp"

namespace tilehound::cli {
namespace {

std::string time_text(double us) {
  if (us >= 1e6) return formatted("{:.2f} s", us / 1e6);
  return us >= 1e3 ? formatted("{:.2f} ms", us / 1e3) : formatted("{:.1f} µs", us);
}

// What the times are if they were not measured, "predicted" or "replayed"; else empty.
std::string unmeasured(const PageContent& content) {
  if (db::is_replay(content.target.device.name)) return "replayed";
  return content.versions ? "" : "predicted";
}

// "GEMM, attention and decoding"
std::string operations_title(const PageContent& content) {
  std::vector<const Operation*> operations = operations_of(content.reports);
  if (operations.size() < 2) return join(operations, "", &Operation::title);
  if (operations.size() > 3) return "kernel";
  const std::string_view last = operations.back()->title;
  operations.pop_back();
  return formatted("{} and {}", join(operations, ", ", &Operation::title), last);
}

std::string card(const std::string& figure, const std::string& meaning) {
  return formatted(R"(<div class="card"><b>{}</b>{}</div>)", figure, meaning);
}

std::string total_card(const PageContent& content) {
  const Total total = workload_total(content.reports);
  const double before = total.baseline_us;
  const double after = total.own_us;
  if (before > 0) {
    return card(formatted("{} {}", time_text(std::abs(before - after)), after <= before ? "saved" : "lost"),
                formatted("{:.1f}% of the workload's {} time: {} with the best baselines, {} with tilehound",
                          100 * std::abs(1 - after / before), operations_title(content), time_text(before),
                          time_text(after)));
  }
  const std::string kind = unmeasured(content);
  return after == 0 ? ""
                    : card(time_text(after), formatted("the workload's {} time{}", operations_title(content),
                                                       kind.empty() ? "" : ", " + kind));
}

std::string comparison_cards(const PageContent& content, const search::Summary& summary) {
  std::string cards =
      card(formatted("{:.3f}×", summary.speedup), "speedup over the best baseline (geometric mean)") +
      card(formatted("{} of {} won", summary.won, summary.compared),
           formatted("{} tied, {} lost; median noise {:.1f}%", summary.tied, summary.lost.size(),
                     100 * summary.median_noise));
  if (const std::optional<GpuTime>& trace = content.gpu_time) {
    const Total total = workload_total(content.reports);
    // The trace may have GEMMs that were not tuned, and no more can be saved than it spent.
    const double saved = std::min(total.baseline_us, trace->gemm_us) * (1 - total.own_us / total.baseline_us);
    cards += card(formatted("{:.3f}×", trace->all_us / (trace->all_us - saved)),
                  "to expect end to end, if the GPU is never idle (an estimate)");
  }
  return cards;
}

std::string headline(const PageContent& content) {
  const search::Summary summary = search::summarize(content.reports);
  // No program runs each of several passes just once, so their sum means nothing.
  const bool has_total = !has_passes(content.reports) || totals_by_pass(content.reports).size() == 1;
  std::string notice;
  std::string cards = has_total ? total_card(content) : "";
  if (summary.compared > 0) {
    cards += comparison_cards(content, summary);
    if (summary.compared < content.reports.size()) {
      notice = formatted("These figures cover {} of {} problems. The table says what became of the rest.",
                         summary.compared, content.reports.size());
    }
  } else {
    const std::string kind = unmeasured(content);
    notice = kind.empty()
                 ? "No problem was compared with a baseline, so there are no speedups."
                 : formatted("<b>Nothing here was measured.</b> Every time is {}, and there are no speedups.",
                             kind);
  }
  if (const std::optional<GpuTime>& trace = content.gpu_time) {
    cards += card(formatted("{:.0f}%", 100 * trace->gemm_us / trace->all_us),
                  formatted("of the trace's {} of GPU time is in GEMM kernels, going by their names",
                            time_text(trace->all_us)));
  }
  return (notice.empty() ? "" : formatted(R"(<p class="notice">{}</p>)", notice)) +
         formatted(R"(<div class="cards">{}</div>)", cards);
}

std::string warning_list(const PageContent& content) {
  constexpr size_t kMostUnfolded = 8;
  std::vector<std::string> warnings = content.warnings;
  if (!content.unsupported.empty()) {
    warnings.push_back(formatted("No figure includes the {} that tilehound cannot run; see the last table.",
                                 counted(content.unsupported.size(), "problem")));
  }
  if (warnings.empty()) return "";
  return formatted(
      R"(<details class="notice"{}><summary><b>{}</b> about the source</summary><ul><li>{}</li></ul></details>)",
      warnings.size() <= kMostUnfolded ? " open" : "", counted(warnings.size(), "warning"),
      join(warnings, "</li>\n<li>", escape_html));
}

std::string text_cell(std::string_view text) { return formatted("<td>{}</td>", escape_html(text)); }

std::string number_cell(double value, const std::string& text, bool known = true) {
  return known ? formatted(R"(<td class="number" data-value="{}">{}</td>)", value, text)
               : R"(<td class="number">–</td>)";
}

std::string count_cell(int64_t count) {
  return number_cell(static_cast<double>(count), std::to_string(count));
}

std::string problem_cell(const std::string& label, const std::vector<std::string>& layers) {
  constexpr size_t kMostUnfolded = 3;
  std::string names = join(layers, "<br>", escape_html);
  if (layers.size() > kMostUnfolded)
    names = formatted("<details><summary>{}</summary>{}</details>", counted(layers.size(), "layer"), names);
  return formatted("<td>{}{}</td>", escape_html(label),
                   layers.empty() ? "" : formatted(R"(<div class="layers">{}</div>)", names));
}

std::string sortable_table(const std::vector<Listing::Column>& columns, const std::string& rows) {
  std::string heads;
  for (const auto& [title, align] : columns) {
    heads += formatted("<th{}><button>{}</button></th>", align == kRight ? R"( class="number")" : "", title);
  }
  return formatted(
      "<div class=\"scroll\"><table><thead><tr>{}</tr></thead><tbody>\n{}</tbody></table></div>\n", heads,
      rows);
}

std::string own_heading(const PageContent& content) {
  const std::string kind = unmeasured(content);
  return (kind.empty() ? "tilehound" : kind) + " µs";
}

std::string pass_text(const sources::Pass& pass, const Total& total) {
  if (pass.tokens == 0) return "as the sources list them";
  if (pass.stands_in && pass.context == 0)
    return "only the experts, as whole layers in place of their grouped products";
  return (pass.stands_in ? "all blocks in one launch, without the head"
                         : join(total.operations, " and ", &Operation::title)) +
         (pass.context > 0 ? formatted("; {} cached keys", pass.context) : "") +
         (pass.optimized ? ", as optimize calls them" : "");
}

std::string totals_table(const PageContent& content) {
  const std::map<sources::Pass, Total> totals = totals_by_pass(content.reports);
  if (totals.size() < 2) return "";
  const bool of_passes = has_passes(content.reports);
  const bool compared = workload_total(content.reports).baseline_us > 0;
  const std::string_view tokens = of_passes ? "tokens" : totals.begin()->second.operations.front()->tokens;
  std::vector<Listing::Column> columns{{std::string(tokens), kRight}, {own_heading(content), kRight}};
  if (compared)
    columns.insert(columns.end(), {{"baseline µs", kRight}, {"speedup", kRight}, {"saved µs", kRight}});
  columns.insert(columns.end(), {{"problems", kRight}, {"what is summed"}});

  std::string rows;
  for (const auto& [pass, total] : totals) {
    const auto& [problems, summed, own, baseline, operations] = total;
    rows += "<tr>" +
            number_cell(static_cast<double>(pass.tokens), std::to_string(pass.tokens), pass.tokens > 0) +
            number_cell(own, microseconds_text(own), own > 0);
    if (compared) {
      const double gain = baseline > 0 ? baseline / own : 0;
      rows += number_cell(baseline, microseconds_text(baseline), baseline > 0) +
              number_cell(gain, formatted("{:.3f}×", gain), baseline > 0) +
              number_cell(baseline - own, formatted("{:.1f}", baseline - own), baseline > 0);
    }
    rows +=
        number_cell(static_cast<double>(summed),
                    summed == problems ? std::to_string(summed) : formatted("{} of {}", summed, problems)) +
        text_cell(pass_text(pass, total)) + "</tr>\n";
  }
  return R"(<h2>Time at each token count</h2><p class="aside">A row adds up its problems, each times its calls. )"
         "What a program does between them is not counted.</p>" +
         sortable_table(columns, rows);
}

// "1, 2048"
std::string tokens_cell(const sources::Entry& entry) {
  constexpr size_t kMostListed = 3;
  std::set<int64_t> tokens;
  for (const auto& [pass, calls] : entry.calls_by_pass) tokens.insert(pass.tokens);
  if (tokens.empty()) return number_cell(0, "", false);
  return number_cell(static_cast<double>(*tokens.begin()),
                     tokens.size() <= kMostListed
                         ? join(tokens, ", ")
                         : formatted("{}, …, {}", *tokens.begin(), *tokens.rbegin()));
}

std::string baseline_cells(const search::Report& report) {
  const Comparison& comparison = report.comparison;
  const bool known = speedup(comparison) > 0;
  const Baseline best = known ? *best_baseline(comparison) : Baseline{"–"};
  const double saved = static_cast<double>(report.entry.calls) * (best.us - comparison.us);
  return number_cell(best.us, microseconds_text(best.us), known) + text_cell(best.name) +
         number_cell(speedup(comparison), formatted("{:.3f}×", speedup(comparison)), known) +
         number_cell(comparison.noise, formatted("{:.1f}%", 100 * comparison.noise), comparison.us > 0) +
         number_cell(saved, formatted("{:.1f}", saved), known);
}

std::string status_cell(const search::Report& report) {
  const bool untuned =
      report.status == search::Status::kMeasured && report.choice == search::Choice::kFirstChoice;
  const std::string status = untuned ? "not tuned" : status_name(report.status);
  const std::string& detail = report.status == search::Status::kFailed ? report.reason : report.config;
  if (detail.empty()) return text_cell(status);
  return formatted("<td><details><summary>{}</summary><code>{}</code></details></td>", status,
                   escape_html(detail));
}

std::string problem_table(const PageContent& content) {
  const std::string kind = unmeasured(content);
  const bool measured = kind.empty();
  const bool of_passes = has_passes(content.reports);
  std::vector<Listing::Column> columns{{"problem"}, {"calls", kRight}, {own_heading(content), kRight}};
  if (of_passes) columns.insert(columns.begin() + 1, {"tokens", kRight});
  if (measured) {
    columns.insert(columns.end(), {{"baseline µs", kRight},
                                   {"baseline"},
                                   {"speedup", kRight},
                                   {"noise", kRight},
                                   {"saved µs", kRight}});
  }
  columns.insert(columns.end(), {{measured ? "of limit" : kind + " of limit", kRight}, {"kernel"}});

  std::string rows;
  for (const search::Report& report : content.reports) {
    const double us = own_us(report);
    const double share = us > 0 ? limit_us(*report.entry.problem, content.target.device) / us : 0;
    rows += "<tr>" + problem_cell(report.entry.problem->label(), report.entry.layers) +
            (of_passes ? tokens_cell(report.entry) : "") + count_cell(report.entry.calls) +
            number_cell(us, microseconds_text(us), us > 0) + (measured ? baseline_cells(report) : "") +
            number_cell(share, formatted("{:.0f}%", 100 * share), us > 0) + status_cell(report) + "</tr>\n";
  }
  return formatted(
             R"(<h2>Every problem</h2><p class="aside">{} Click a heading to sort, and a kernel for its config.</p>)",
             join(operations_of(content.reports), " ", &Operation::legend)) +
         sortable_table(columns, rows);
}

std::string unsupported_table(const std::vector<sources::Unsupported>& problems) {
  if (problems.empty()) return "";
  std::string rows;
  for (const auto& [fields, calls, reason, layers] : problems) {
    rows += "<tr>" + problem_cell(fields_text(fields), layers) + count_cell(calls) + text_cell(reason) +
            "</tr>\n";
  }
  return "<h2>Problems that tilehound cannot run</h2>" +
         sortable_table({{"problem"}, {"calls", kRight}, {"reason"}}, rows);
}

std::string_view mode_meaning(Mode mode) {
  if (mode == Mode::kMixed)
    return "the GPU's time for a call that follows an ordinary kernel, in a CUDA graph";
  if (mode == Mode::kOffline)
    return "the GPU's time for a call that follows another like it, in a CUDA graph";
  return "the host's time from a call to its completion, after the GPU has idled";
}

std::string method(const PageContent& content) {
  std::vector<std::string> points{formatted("<b>Mode {}:</b> {}.", objective_text(content.target.objective),
                                            mode_meaning(content.target.objective.mode))};
  if (db::is_replay(content.target.device.name)) {
    points.emplace_back("<b>Times</b> are replayed from a table. No kernel was compiled, run or checked.");
  } else if (const std::optional<Versions>& versions = content.versions) {
    points.emplace_back(
        "<b>Times</b> are medians of interleaved rounds on normally distributed data, taken afresh once the "
        "kernel was chosen and had passed its checks. Those marked “stored” are from an earlier run.");
    for (const Operation* operation : operations_of(content.reports)) {
      points.push_back(formatted("<b>The {} baseline</b> is {}", operation->title, operation->baselines));
    }
    points.insert(
        points.end(),
        {"<b>Noise</b> is the difference between two timings of the same kernel. A speedup that close to 1 "
         "is a tie.",
         "<b>Time saved</b> is each problem's difference times its calls, losses included. A source without "
         "call counts gives each problem one.",
         formatted("<b>Software:</b> driver {}; {}; {}.", escape_html(versions->driver),
                   escape_html(versions->compiler),
                   versions->vendor.empty() ? "no baseline library" : escape_html(versions->vendor))});
  } else {
    points.emplace_back(
        "<b>Times</b> are the cost model's, as there was no GPU. The kernels were compiled, but never run or "
        "checked.");
  }
  points.emplace_back(
      "<b>The limit</b> is the time at the GPU's sustained arithmetic or memory rate, plus 1 µs for a "
      "launch.");
  return formatted("<h2>Method</h2><ul><li>{}</li></ul>\n", join(points, "</li>\n<li>"));
}

}  // namespace

std::string report_page(const PageContent& content) {
  const std::string kind = unmeasured(content);
  std::string title = formatted("{}{} performance on {}", kind.empty() ? "" : kind + " ",
                                operations_title(content), escape_html(content.target.device.name));
  title.front() = static_cast<char>(std::toupper(title.front()));
  return formatted(R"(<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<title>{0}</title><style>{1}</style></head>
<body><header><h1>{0}</h1><p>tilehound {2} · {3}</p><p><code>{4}</code></p></header>
<main>{5}</main>
<script>{6}</script></body></html>
)",
                   title, kPageStyle, TILEHOUND_VERSION, counted(content.reports.size(), "problem"),
                   escape_html(content.command),
                   headline(content) + warning_list(content) + totals_table(content) +
                       speedup_figure(content.reports) +
                       roofline_figure(content.reports, content.target.device) + problem_table(content) +
                       unsupported_table(content.unsupported) + method(content),
                   kPageScript);
}

}  // namespace tilehound::cli
