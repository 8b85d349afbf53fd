// Makes the folder `data` again for the GPU at hand: its tables, the policy, the scores and the winners.
#pragma once

#include <filesystem>

#include "referee/referee.hpp"
#include "search/run.hpp"

namespace tilehound::search {

struct RemakeOptions {
  std::filesystem::path data;
  std::filesystem::path database;  // For the winners.
  Seconds budget{540};
  int passes = 150;     // Of training, if the budget has room for them.
  size_t ranked = 200;  // How many of the cost model's configs a held-out problem is to have.
  std::function<void(const std::string&)> note = [](const std::string&) {};
};

// Each stage writes as it goes, and another run goes on from there. False if it was interrupted, or if a
// first guess or a layer failed. Throws Cause::kBadInput for a GPU model that has no name, and for a fault in
// the lists of problems.
bool remake(const RemakeOptions& options, referee::Referee& referee, const Host& host);

}  // namespace tilehound::search
