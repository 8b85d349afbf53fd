// The report's charts, as inline SVG. The page's style sheet colours them by class.
#pragma once

#include <string>
#include <vector>

#include "search/report.hpp"

namespace tilehound::cli {

// Safe between tags, and in a quoted attribute.
std::string escape_html(std::string_view text);

// Measured, or else predicted, or else 0.
double own_us(const search::Report& report);

// A bar for each problem that has a baseline; of many, the heaviest. Empty if none has.
std::string speedup_figure(const std::vector<search::Report>& reports);

// Empty if no problem has a time.
std::string roofline_figure(const std::vector<search::Report>& reports, const gpu::Device& device);

}  // namespace tilehound::cli
