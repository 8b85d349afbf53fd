// The results of tune or bench as one web page, which loads nothing else.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "search/report.hpp"

namespace tilehound::cli {

// How much of a profiled program's GPU time goes to GEMMs.
struct GpuTime {
  double all_us = 0;   // Kernels, copies and fills, added up.
  double gemm_us = 0;  // The kernels that are named as GEMMs are.
};

// Nothing unless `source` is a file with a PyTorch profiler trace that has GPU events.
std::optional<GpuTime> read_gpu_time(const std::string& source);

struct PageContent {
  std::vector<search::Report> reports;
  std::vector<sources::Unsupported> unsupported;
  Target target;
  std::optional<Versions> versions;  // Nothing if there was no GPU, so that every time is predicted.
  std::string command;
  std::optional<GpuTime> gpu_time;
  std::vector<std::string> warnings;  // From reading the sources, with their errors.
};

std::string report_page(const PageContent& content);

// Safe between tags, and in a quoted attribute.
std::string escape_html(std::string_view text);

// Measured, or else predicted, or else 0.
double own_us(const search::Report& report);

// Of problems, each times its calls. If any has a baseline, only those that have one are summed. Losses
// count.
struct Total {
  size_t problems = 0;
  size_t summed = 0;
  double own_us = 0;
  double baseline_us = 0;
  std::vector<const Operation*> operations;
};

Total workload_total(const std::vector<search::Report>& reports);

// Whether --tokens made some of the problems.
bool has_passes(const std::vector<search::Report>& reports);
// The problems that no pass has are under one without tokens. Without any, a list that has the same problems
// at each token count is divided by that count, and any other is not divided.
std::map<sources::Pass, Total> totals_by_pass(const std::vector<search::Report>& reports);

// The charts are inline SVG, which the page's style sheet colours by class.
// A bar for each problem that has a baseline; of many, the heaviest. Empty if none has.
std::string speedup_figure(const std::vector<search::Report>& reports);

// Empty if no problem has a time.
std::string roofline_figure(const std::vector<search::Report>& reports, const gpu::Device& device);

}  // namespace tilehound::cli
