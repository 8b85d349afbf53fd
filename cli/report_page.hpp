// The results of tune or bench as one web page, which loads nothing else.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "gpu_time.hpp"
#include "search/report.hpp"

namespace tilehound::cli {

struct PageContent {
  std::vector<search::Report> reports;
  std::vector<sources::Unsupported> unsupported;
  Target target;
  std::optional<Versions> versions;  // Nothing if there was no GPU, so that every time is predicted.
  std::string command;
  std::optional<GpuTime> gpu_time;
};

std::string report_page(const PageContent& content);

}  // namespace tilehound::cli
