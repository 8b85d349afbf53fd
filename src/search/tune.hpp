// The search: screen the configs that a strategy proposes, judge the fastest, store the winner.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "db/database.hpp"
#include "ops/family_set.hpp"
#include "referee/referee.hpp"
#include "search/reward.hpp"
#include "search/run.hpp"
#include "search/strategy.hpp"

namespace tilehound::search {

struct TuneOptions {
  Objective objective;
  int candidates = 32;  // For each problem.
  bool force = false;   // Reuses no measurement and no winner.
  std::optional<Seconds> budget;
  std::string command;  // Stored with each result.
  FamilySet families;
  Strategy strategy;
  int64_t total_candidates = 0;  // A budget for all problems together; 0 for none.
  Reward reward;                 // Only for how a budget is shared. Its objective is not looked at.
};

// One report for each entry, in their order. Each verdict is stored as it arrives, and a later run goes on
// from there. Throws Cause::kStorage; any other failure is one problem's.
std::vector<Report> tune(const std::vector<sources::Entry>& entries, const TuneOptions& options,
                         referee::Referee& referee, db::Database& database, const Host& host);

// The same with a referee for each GPU. Throws Cause::kBadInput unless they are of one model.
std::vector<Report> tune(const std::vector<sources::Entry>& entries, const TuneOptions& options,
                         std::span<referee::Referee* const> referees, db::Database& database,
                         const Host& host);

// What is left of tuning without a GPU: ranks each problem's configs, and compiles the first few.
std::vector<Report> predict(const std::vector<sources::Entry>& entries, const TuneOptions& options,
                            const gpu::Device& device, const Host& host);

}  // namespace tilehound::search
