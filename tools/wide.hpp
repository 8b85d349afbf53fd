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
  Seconds budget{300};                 // Choosing and timing the winners may overrun it.
  std::function<void()> save = [] {};  // Called every few seconds, with the table in order.
};

// For each sheet without a winner: times the cost model's best, random configs and neighbours of the fastest,
// as many as the budget allows, and then chooses the winner and times the fastest afresh. Compiling is the
// slowest part, so the kernels that most problems want most go first. An interrupted search can be resumed.
void search_widely(Table& table, const WideOptions& options, referee::Referee& referee, const Host& host);

}  // namespace tilehound::search
