// Searching against a table instead of a GPU.
#pragma once

#include <memory>

#include "referee/referee.hpp"
#include "search/run.hpp"
#include "search/table.hpp"

namespace tilehound::search {

// `timing` is null for a config that the table lacks.
Verdict recorded_verdict(const Timing* timing);

// Answers from the table, and refuses what it lacks. Nothing is run or checked, so its GPU has another name,
// and no runtime takes its winners. Throws Cause::kBadInput unless the table is of one GPU model.
std::unique_ptr<referee::Referee> replay_referee(Table table);

// Makes `host` one that compiles nothing, as that referee needs.
void skip_compiling(Host& host);

}  // namespace tilehound::search
