// Measures, checks or repairs kernels that are known already. Nothing is searched for.
#pragma once

#include <vector>

#include "db/database.hpp"
#include "ops/family_set.hpp"
#include "ops/guide.hpp"
#include "referee/referee.hpp"
#include "search/report.hpp"
#include "search/run.hpp"
#include "search/strategy.hpp"

namespace tilehound::search {

struct BenchOptions {
  Objective objective;
  // If there are none, each problem gets its planned configs, else its winner (this objective's, else any),
  // else the strategy's first choice.
  std::vector<Config> configs;
  FamilySet families;
  Strategy strategy;
};

// Whether a stored config is of a family that the set admits. Any is, unless the set is of `only` some.
bool admits(const FamilySet& families, std::string_view config);

// The target's own winner, else another objective's with the same constraints, else null.
const db::Winner* find_winner(const std::vector<db::Winner>& winners, const Problem& problem,
                              const Target& target, const FamilySet& families);

// For each entry in order, a report for each of the configs. `database` may be null.
std::vector<Report> bench(const std::vector<sources::Entry>& entries, const BenchOptions& options,
                          referee::Referee& referee, const db::Database* database, const Host& host);

// A report for each winner, from the referee's checks of its stored cubin.
std::vector<Report> verify(const std::vector<db::Winner>& winners, referee::Referee& referee,
                           const db::Database& database, const Host& host);

// For a winner whose cubin is damaged: compiles its config again. If that gives the very kernel that was
// verified, it is stored, and the result is true. Otherwise the winner is removed, and a search of its
// problem chooses again.
bool repair(const db::Winner& damaged, db::Database& database);

struct Rung {
  LadderStep step;
  // Status::kPredicted without a referee, and for a step that would take too long to run. Status::kNotReached
  // for one with an obstacle.
  Report report;
};

// What each optimisation buys: a rung for each step, in order. Every measured step has passed the referee's
// checks. `referee` may be null.
std::vector<Rung> measure_ladder(const sources::Entry& entry, const std::vector<LadderStep>& steps,
                                 const Target& target, referee::Referee* referee, const Host& host);

}  // namespace tilehound::search
