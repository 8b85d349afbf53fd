// What became of each problem, and of all of them together.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "ops/result.hpp"
#include "sources/sources.hpp"

namespace tilehound::search {

enum class Status {
  kMeasured,   // Checked and timed in this run.
  kStored,     // An earlier run's figures.
  kReplayed,   // Taken from a table; nothing was run.
  kPredicted,  // Compiled, but never run.
  kVerified,   // Checked, but not timed.
  kFailed,
  kNotReached,  // The budget ran out, or the run was interrupted.
};

// Why this kernel, and no other.
enum class Choice { kWinner, kFirstChoice, kGiven };

struct Report {
  sources::Entry entry;
  Status status = Status::kNotReached;
  Choice choice = Choice::kWinner;
  std::string config;       // Empty if none was chosen.
  double predicted_us = 0;  // 0 if unknown.
  Comparison comparison;    // Only with kMeasured, kStored and kReplayed.
  std::string reason;       // Only with kFailed.
};

// Runs `work`. An Error that concerns this problem alone makes the report a failure; a storage failure
// concerns every problem, and passes through.
void attempt(Report& report, const std::function<void()>& work);

// "wrong: row 3 differs ..."
std::string describe(const Verdict& refusal);

// Of the reports that have baselines. A difference within a report's noise is a tie.
struct Summary {
  size_t compared = 0;
  size_t won = 0;
  size_t tied = 0;
  std::vector<const Report*> lost;  // The worst first.
  const Report* worst = nullptr;
  double speedup = 0;  // The geometric mean.
  double median_noise = 0;
};

Summary summarize(const std::vector<Report>& reports);

}  // namespace tilehound::search
