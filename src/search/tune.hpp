// The search: screen the cost model's best configs and their neighbours, judge the fastest, store the winner.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "db/database.hpp"
#include "ops/family_set.hpp"
#include "referee/referee.hpp"
#include "search/report.hpp"
#include "search/run.hpp"

namespace tilehound::search {

struct TuneOptions {
  Objective objective;
  int candidates = 32;  // For each problem.
  bool force = false;   // Reuses no measurement and no winner.
  std::optional<Seconds> budget;
  std::string command;  // Stored with each result.
  FamilySet families;
};

// One report for each entry, in their order. Each verdict is stored as it arrives, and a later run goes on
// from there. Throws Cause::kStorage; any other failure is one problem's.
std::vector<Report> tune(const std::vector<sources::Entry>& entries, const TuneOptions& options,
                         referee::Referee& referee, db::Database& database, const Host& host);

// What is left of tuning without a GPU: ranks each problem's configs, and compiles the first few.
std::vector<Report> predict(const std::vector<sources::Entry>& entries, const TuneOptions& options,
                            const gpu::Device& device, const Host& host);

}  // namespace tilehound::search
