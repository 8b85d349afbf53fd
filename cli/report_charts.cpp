// The report's charts.
#include <algorithm>
#include <cmath>

#include "base/format.hpp"
#include "listings.hpp"
#include "report_page.hpp"

namespace tilehound::cli {
namespace {

// Lengths are in the SVG's own units.
constexpr double kChartWidth = 960;
constexpr size_t kMostBars = 48;

// Places values along an axis, with equal ratios equally far apart.
struct LogScale {
  double low, high;
  double start, end;

  double operator()(double value) const {
    return start + (end - start) * std::log(value / low) / std::log(high / low);
  }
};

std::string svg_text(double x, double y, std::string_view anchor, std::string_view text) {
  return formatted(R"(<text x="{:.1f}" y="{:.1f}" text-anchor="{}">{}</text>)", x, y, anchor,
                   escape_html(text));
}

std::string svg_line(double x1, double y1, double x2, double y2, std::string_view style) {
  return formatted(R"(<line x1="{:.1f}" y1="{:.1f}" x2="{:.1f}" y2="{:.1f}" class="{}"/>)", x1, y1, x2, y2,
                   style);
}

std::string svg_figure(std::string_view title, double height, const std::string& shapes,
                       const std::string& caption) {
  return formatted(
      R"(<h2>{0}</h2><figure><div class="scroll"><svg viewBox="0 0 {1} {2}" role="img" aria-label="{0}">{3}</svg></div>)"
      "<figcaption>{4}</figcaption></figure>\n",
      title, kChartWidth, height, shapes, caption);
}

std::string_view verdict_class(const Comparison& comparison) {
  const double gain = speedup(comparison);
  if (gain == 0) return "alone";
  if (std::abs(gain - 1) <= comparison.noise) return "tied";
  return gain > 1 ? "won" : "lost";
}

constexpr std::string_view kVerdictKey =
    R"(<b class="won">Faster</b> than the best baseline, <b class="tied">tied</b> within noise, or <b class="lost">slower</b>.)";

// "mlp.down_proj · 1x4096x14336 bf16 tn"
std::string chart_label(const sources::Entry& entry) {
  if (entry.layers.empty()) return entry.problem->label();
  const std::string_view layer = entry.layers.front();
  const size_t block = layer.rfind("*.");
  return formatted("{}{} · {}", layer.substr(block == std::string::npos ? 0 : block + 2),
                   entry.layers.size() > 1 ? ", …" : "", entry.problem->label());
}

struct RooflinePoint {
  const search::Report* report;
  double intensity;  // FLOP a byte.
  double teraflops;
};

std::string roofline_axes(const LogScale& x, const LogScale& y) {
  std::string shapes;
  // The bounds are powers of ten, up to rounding.
  for (double tick = x.low; tick < 2 * x.high; tick *= 10) {
    shapes += svg_line(x(tick), y.start, x(tick), y.end, "grid") +
              svg_text(x(tick), y.start + 18, "middle", formatted("{:g}", tick));
  }
  for (double tick = y.low; tick < 2 * y.high; tick *= 10) {
    shapes += svg_line(x.start, y(tick), x.end, y(tick), "grid") +
              svg_text(x.start - 8, y(tick) + 4, "end", formatted("{:g}", tick));
  }
  return shapes +
         svg_text((x.start + x.end) / 2, y.start + 40, "middle", "FLOP for each byte read or written") +
         svg_text(x.start - 8, y.end - 16, "end", "TFLOP/s");
}

}  // namespace

std::string escape_html(std::string_view text) {
  std::string escaped;
  for (const char c : text) {
    const bool is_markup = std::string_view("<>&\"'").find(c) != std::string_view::npos;
    escaped += is_markup ? formatted("&#{};", int{c}) : std::string(1, c);
  }
  return escaped;
}

double own_us(const search::Report& report) {
  return report.status == search::Status::kPredicted ? report.predicted_us : report.comparison.us;
}

std::string speedup_figure(const std::vector<search::Report>& reports) {
  constexpr double kRow = 20;
  constexpr double kLetterWidth = 7;
  std::vector<const search::Report*> shown;
  for (const search::Report& report : reports) {
    if (speedup(report.comparison) > 0) shown.push_back(&report);
  }
  if (shown.empty()) return "";
  const size_t compared = shown.size();
  std::ranges::stable_sort(shown, std::greater{}, [](const search::Report* report) {
    return static_cast<double>(report->entry.calls) * best_baseline(report->comparison)->us;
  });
  shown.resize(std::min(compared, kMostBars));
  const auto gain = [](const search::Report* report) { return speedup(report->comparison); };
  std::ranges::stable_sort(shown, std::greater{}, gain);

  double labels_end = 340;
  for (const search::Report* report : shown) {
    const double width = kLetterWidth * static_cast<double>(chart_label(report->entry).size());
    labels_end = std::clamp(width, labels_end, kChartWidth * 2 / 3);
  }
  const LogScale x{std::min(gain(shown.back()), 0.98), std::max(gain(shown.front()), 1.1), labels_end + 70,
                   kChartWidth - 60};
  std::string shapes;
  double top = 0;
  for (const search::Report* report : shown) {
    const double tip = x(gain(report));
    const bool rightwards = gain(report) >= 1;
    shapes += svg_text(labels_end, top + 14, "end", chart_label(report->entry));
    shapes +=
        formatted(R"(<rect x="{:.1f}" y="{}" width="{:.1f}" height="14" class="{}"/>)", std::min(tip, x(1)),
                  top + 3, std::abs(tip - x(1)), verdict_class(report->comparison));
    shapes += svg_text(tip + (rightwards ? 6 : -6), top + 14, rightwards ? "start" : "end",
                       formatted("{:.3f}×", gain(report)));
    top += kRow;
  }
  shapes += svg_line(x(1), 0, x(1), top, "roof") + svg_text(x(1), top + 16, "middle", "baseline");
  const std::string left_out =
      compared == shown.size()
          ? ""
          : formatted(" These are the {} of {} problems that take the most time; the table has all.",
                      shown.size(), compared);
  const std::string caption =
      formatted("{} {}", kVerdictKey, join(operations_of(reports), " ", &Operation::legend));
  return svg_figure("Speedup by shape", top + 24, shapes, caption + left_out);
}

std::string roofline_figure(const std::vector<search::Report>& reports, const gpu::Device& device) {
  std::vector<RooflinePoint> points;
  for (const search::Report& report : reports) {
    const Problem& problem = *report.entry.problem;
    if (own_us(report) > 0)
      points.push_back({&report, problem.flops() / problem.bytes(), problem.flops() / own_us(report) / 1e6});
  }
  if (points.empty()) return "";
  const double roof = device.sustained_flops / 1e12;
  const double ridge = device.sustained_flops / device.sustained_bandwidth;
  const auto decade_below = [](double value) { return std::pow(10, std::floor(std::log10(value))); };
  const auto [leanest, densest] = std::ranges::minmax(points, {}, &RooflinePoint::intensity);
  const auto [slowest, fastest] = std::ranges::minmax(points, {}, &RooflinePoint::teraflops);
  const LogScale x{decade_below(std::min(leanest.intensity, ridge / 10)),
                   10 * decade_below(std::max(densest.intensity, 2 * ridge)), 70, kChartWidth - 30};
  const double roof_at_left = roof * x.low / ridge;
  const LogScale y{decade_below(std::min(slowest.teraflops, roof_at_left)),
                   10 * decade_below(std::max(fastest.teraflops, roof)), 390, 34};

  std::string shapes = roofline_axes(x, y) + svg_line(x.start, y(roof_at_left), x(ridge), y(roof), "roof") +
                       svg_line(x(ridge), y(roof), x.end, y(roof), "roof");
  std::string kind;  // Of times that were not measured.
  bool compared = false;
  for (const auto& [report, intensity, teraflops] : points) {
    if (report->status == search::Status::kPredicted || report->status == search::Status::kReplayed)
      kind = status_name(report->status);
    compared |= speedup(report->comparison) > 0;
    shapes += formatted(
        R"(<circle cx="{:.1f}" cy="{:.1f}" r="4.5" class="{}"><title>{}: {:.3g} TFLOP/s{}</title></circle>)",
        x(intensity), y(teraflops), kind.empty() ? verdict_class(report->comparison) : "guess",
        escape_html(chart_label(report->entry)), teraflops, kind.empty() ? "" : ", " + kind);
  }
  return svg_figure(kind.empty() ? "Roofline" : formatted("Roofline ({})", kind), 440, shapes,
                    formatted("Each dot is tilehound's kernel for one problem. The line is what this GPU "
                              "sustains: {:.2f} TB/s and {:.0f} TFLOP/s. {}",
                              device.sustained_bandwidth / 1e12, roof, compared ? kVerdictKey : ""));
}

}  // namespace tilehound::cli
