// Measures what each optimisation buys, step by step.
#pragma once

#include <vector>

#include "ops/guide.hpp"
#include "referee/referee.hpp"
#include "search/report.hpp"
#include "search/run.hpp"

namespace tilehound::search {

struct Rung {
  LadderStep step;
  // Status::kPredicted without a referee, and for a step that would take too long to run. Status::kNotReached
  // for one with an obstacle.
  Report report;
};

// A rung for each step, in order. Every measured step has passed the referee's checks. `referee` may be null.
std::vector<Rung> measure_ladder(const sources::Entry& entry, const std::vector<LadderStep>& steps,
                                 const Target& target, referee::Referee* referee, const Host& host);

}  // namespace tilehound::search
