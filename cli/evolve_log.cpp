// `evolve log`: the lineage as a table, and as a picture.
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>

#include "base/error.hpp"
#include "base/files.hpp"
#include "commands.hpp"
#include "console.hpp"
#include "evolve/digest.hpp"
#include "report_page.hpp"

namespace tilehound::cli {
namespace {

// The other columns, with their gaps, up to try 9999.
constexpr size_t kColumnsBeforeNote = 54;

// As much of its first line as the terminal has room for.
std::string note_cell(std::string_view note) {
  winsize terminal{};
  ioctl(STDOUT_FILENO, TIOCGWINSZ, &terminal);
  size_t room = std::max<size_t>(terminal.ws_col, kTerminalColumns) - kColumnsBeforeNote;
  note = note.substr(0, note.find('\n'));
  if (note.size() <= room) return std::string(note);
  for (room -= 3; room > 0 && (note[room] & 0xC0) == 0x80;) --room;  // Not within a UTF-8 character.
  return formatted("{}...", note.substr(0, room));
}

bool has_times(const evolve::Try& tried) { return tried.score && tried.score->refusal.empty(); }

// Tries from left to right, at their speed relative to the first version. Refused ones lie along the bottom.
std::string lineage_plot(const evolve::Workspace& workspace) {
  constexpr double kStart = 70;
  constexpr double kEnd = 780;
  constexpr double kTop = 50;
  constexpr double kBottom = 310;
  constexpr double kLowestShown = 0.8;
  constexpr int kGridLines = 5;
  const std::vector<evolve::Try>& tries = workspace.tries();
  double low = 0.99;
  double high = 1.01;
  for (const evolve::Try& tried : tries) {
    if (!has_times(tried)) continue;
    low = std::max(std::min(low, tried.score->total_gain), kLowestShown);
    high = std::max(high, tried.score->total_gain);
  }
  const auto x = [&](int id) {
    return kStart + (kEnd - kStart) * (id + 0.5) / static_cast<double>(tries.size());
  };
  const auto y = [&](double gain) {
    return kBottom - (kBottom - kTop) * (std::max(gain, low) - low) / (high - low);
  };

  std::string shapes;
  for (int line = 0; line < kGridLines; ++line) {
    const double gain = low + (high - low) * line / (kGridLines - 1);
    shapes += formatted(
        R"(<path d="M{} {:.1f}H{}" stroke="#ddd"/><text x="{}" y="{:.1f}" text-anchor="end">{}</text>)",
        kStart, y(gain), kEnd, kStart - 8, y(gain) + 4, evolve::percent_text(gain));
  }
  std::string steps = formatted("M{:.1f} {:.1f}", x(0), y(1));
  for (const evolve::Try& tried : tries) {
    if (tried.id % (tries.size() / 20 + 1) == 0) {
      shapes += formatted(R"(<text x="{:.1f}" y="{}" text-anchor="middle">{}</text>)", x(tried.id),
                          kBottom + 42, tried.id);
    }
    if (!tried.score || tried.missing) continue;
    const double height = has_times(tried) ? y(tried.score->total_gain) : kBottom + 18;
    if (tried.version) steps += formatted("H{:.1f}V{:.1f}", x(tried.id), height);
    shapes +=
        formatted("<circle cx=\"{:.1f}\" cy=\"{:.1f}\" r=\"5\" fill=\"{}\"><title>{}</title></circle>\n",
                  x(tried.id), height,
                  tried.version      ? "#1a7f4b"
                  : has_times(tried) ? "#999"
                                     : "#c0392b",
                  escape_html(printable(evolve::try_headline(tried, workspace.task()))));
  }
  return formatted(
      R"(<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 800 365" font-family="sans-serif" font-size="12">)"
      R"(<rect width="800" height="365" fill="white"/><text x="{}" y="26">Speed of each try over the first version. )"
      R"(Green: a version. Grey: right, but not kept. Red: refused.</text>)"
      "\n<path d=\"{}H{}\" fill=\"none\" stroke=\"#1a7f4b\"/>{}</svg>\n",
      kStart, steps, kEnd, shapes);
}

Row try_row(const evolve::Try& tried, const evolve::Workspace& workspace) {
  const evolve::Score score = tried.score.value_or(evolve::Score{});
  const std::vector<evolve::Score> exams = workspace.exams_of(tried);
  return {{"try", int64_t{tried.id}},
          {"parent", tried.missing ? Value() : Value(int64_t{tried.parent})},
          {"standing", std::string(evolve::standing_of(tried, workspace.task()))},
          {"version", tried.version ? Value(int64_t{*tried.version}) : Value()},
          {"rival", tried.score && !tried.missing ? Value(int64_t{score.rival}) : Value()},
          {"gain", known(score.gain)},
          {"noise", has_times(tried) ? Value(score.noise) : Value()},
          {"total_gain", known(score.total_gain)},
          {"speedup", known(score.speedup)},
          {"held_out_gain", known(exams.empty() ? 0 : exams.back().gain)},
          {"gpu", known(score.gpu)},
          {"author", known(tried.author)},
          {"note", known(tried.note)},
          {"reason", known(score.refusal)}};
}

}  // namespace

Exit evolve_log_command(const Arguments& arguments) {
  const std::string& plot = arguments.evolve.out;
  if (!plot.empty() && !plot.ends_with(".svg"))
    fail(Cause::kBadInput, "--plot is \"{}\"; expected a name that ends in .svg", plot);
  const evolve::Workspace workspace(arguments.evolve.workspace, note);
  workspace.mirror_to_git();

  Listing listing{.columns = {{"try", kRight},
                              {"from", kRight},
                              {"standing"},
                              {"over best", kRight},
                              {"over first", kRight},
                              {"speedup", kRight},
                              {"note"}}};
  for (const evolve::Try& tried : workspace.tries()) {
    const bool compared = has_times(tried) && tried.id > 0;
    listing.lines.push_back(
        {std::to_string(tried.id), tried.id > 0 && !tried.missing ? std::to_string(tried.parent) : "-",
         std::string(evolve::standing_of(tried, workspace.task())),
         compared ? evolve::percent_text(tried.score->gain) : "-",
         compared ? evolve::percent_text(tried.score->total_gain) : "-",
         has_times(tried) && tried.score->speedup > 0 ? formatted("{:.3f}", tried.score->speedup) : "-",
         note_cell(tried.note)});
    listing.rows.push_back(try_row(tried, workspace));
    for (const evolve::Score& exam : workspace.exams_of(tried)) {
      listing.summary.push_back(
          formatted("Try {} on the held-out problems: {}", tried.id,
                    exam.refusal.empty() ? evolve::gain_text(exam) + " on " + exam.gpu : exam.refusal));
    }
  }
  print(listing, arguments.format);
  if (!plot.empty()) write_file_atomically(plot, lineage_plot(workspace));
  return Exit::kDone;
}

}  // namespace tilehound::cli
