// A search wide enough to stand for the best that there is, recorded so that strategies can be scored on it.
#pragma once

#include <map>

#include "referee/referee.hpp"
#include "search/run.hpp"
#include "search/strategy.hpp"
#include "search/table.hpp"

namespace tilehound::search {

struct Duellist {
  const Strategy* strategy = nullptr;
  int width = 1;
};

struct WideOptions {
  size_t ranked = 200;
  size_t random = 200;
  std::map<std::string, std::vector<Config>> given;  // More configs to time, by problem.
  std::vector<Duellist>
      guests;           // All that they try is timed, and their choices afresh, so their replay is exact.
  Seconds budget{300};  // Choosing and timing the winners may overrun it.
  std::function<void()> save = [] {};  // Called every few seconds, with the table in order.
};

// For each sheet without a winner: times the cost model's best, random configs and neighbours of the fastest,
// as many as the budget allows, and then chooses the winner and times the fastest afresh. Compiling is the
// slowest part, so the kernels that most problems want most go first. An interrupted search can be resumed.
void search_widely(Table& table, const WideOptions& options, referee::Referee& referee, const Host& host);

// A strategy's choice for one problem, and the wide search's, timed side by side.
struct Duel {
  Config config;
  double us = 0;
  double winner_us = 0;
};

// Lets each duellist search each sheet that has a winner, and adds what they time to the table. The result
// is by sheet and then by duellist, and empty for a sheet that the run did not reach.
std::vector<std::vector<Duel>> hold_duels(Table& table, const std::vector<Duellist>& duellists,
                                          referee::Referee& referee, const Host& host);

}  // namespace tilehound::search
