// Puts a batch before the referee. It needs no workspace, no network and no git.
#pragma once

#include <functional>

#include "evolve/machine.hpp"
#include "evolve/records.hpp"

namespace tilehound::evolve {

// The configs at which a try of `family` is timed on one problem, the likeliest first: the best version's
// fastest, and the family's own variations of the first of them.
std::vector<Config> configs_to_time(const Family& family, const Try& best, const Problem& problem,
                                    const Target& target);

// Fills in each missing score and profile, and then the exam. It calls `save` after each of them, and starts
// no other once the host is interrupted; scoring the same batch again goes on from there.
void score_batch(Batch& batch, const Machine& machine, const std::function<void()>& save);

}  // namespace tilehound::evolve
