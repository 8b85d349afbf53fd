#include "search/report.hpp"

#include <algorithm>
#include <cmath>

#include "base/error.hpp"
#include "referee/statistics.hpp"

namespace tilehound::search {

void attempt(Report& report, const std::function<void()>& work) {
  try {
    work();
  } catch (const Error& error) {
    if (error.cause() == Cause::kStorage) throw;
    report.status = Status::kFailed;
    report.reason = error.what();
  }
}

std::string describe(const Verdict& refusal) {
  return formatted("{}: {}", to_string(refusal.outcome), refusal.reason);
}

Summary summarize(const std::vector<Report>& reports) {
  std::vector<const Report*> compared;
  for (const Report& report : reports) {
    if (speedup(report.comparison) > 0) compared.push_back(&report);
  }
  if (compared.empty()) return {};
  std::ranges::stable_sort(compared, {}, [](const Report* report) { return speedup(report->comparison); });

  Summary summary{.compared = compared.size(), .worst = compared.front()};
  std::vector<double> noises;
  double log_sum = 0;
  for (const Report* report : compared) {
    const double gain = speedup(report->comparison);
    log_sum += std::log(gain);
    noises.push_back(report->comparison.noise);
    if (std::abs(gain - 1) <= report->comparison.noise) {
      ++summary.tied;
    } else if (gain > 1) {
      ++summary.won;
    } else {
      summary.lost.push_back(report);
    }
  }
  summary.speedup = std::exp(log_sum / static_cast<double>(compared.size()));
  summary.median_noise = referee::median(noises);
  return summary;
}

}  // namespace tilehound::search
