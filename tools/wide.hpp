// A search wide enough to stand for the best that there is, recorded so that strategies can be scored on it.
#pragma once

#include <map>

#include "referee/referee.hpp"
#include "search/run.hpp"
#include "search/strategy.hpp"
#include "search/table.hpp"

namespace tilehound::search {

struct ScoredStrategy {
  Strategy strategy;
  int width = 1;
};

struct WideOptions {
  size_t ranked = 200;
  size_t random = 200;
  std::map<std::string, std::vector<Config>> given;  // More configs to time, by problem.
  // All that these try is timed, and their choices afresh, so that their replay is exact.
  std::vector<ScoredStrategy> scored;
  bool chooses_winners = true;
  double choosing_from = 0.8;          // A share of the budget.
  Seconds budget{300};                 // Choosing and timing the winners may overrun it by a quarter.
  std::function<void()> save = [] {};  // Called every few seconds, with the sheets in order.
  std::function<void(const std::string&)> warn = [](const std::string&) {};
};

// The table at `path`, if there is one, with a sheet for each of the problems. Throws Cause::kBadInput if it
// is of another GPU model.
Table open_table(const std::filesystem::path& path, const std::vector<ProblemPtr>& problems,
                 const gpu::Device& device);

std::vector<Sheet*> sheets_of(Table& table);

// For each sheet: times the cost model's best, random configs and neighbours of the fastest, as many as the
// budget allows, and then chooses the winner and times the fastest afresh. Compiling is the slowest part, so
// the kernels that most problems want most go first. A problem that cannot run is left out, with a warning.
// False if another search would add to it. That one keeps a winner unless it finds a faster config.
bool search_widely(std::vector<Sheet*> sheets, const WideOptions& options, referee::Referee& referee,
                   const Host& host);

}  // namespace tilehound::search
