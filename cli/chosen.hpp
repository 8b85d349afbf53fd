// The one kernel that explain and emit speak of.
#pragma once

#include <optional>

#include "inputs.hpp"
#include "search/report.hpp"

namespace tilehound::cli {

struct Chosen {
  sources::Entry entry;
  Target target;  // With a winner, the objective is the one that it won under.
  search::Choice choice = search::Choice::kFirstChoice;
  Config config;
  jit::Program program;
  jit::CubinPtr cubin;                   // Of `program`.
  std::optional<Comparison> comparison;  // A winner's stored figures.
};

struct Choices {
  std::vector<Chosen> kernels;
  Exit status = Exit::kDone;
};

// For each problem --config, else its winner (this mode's, else any), else the strategy's first choice. A
// problem that gets none is named on standard error, and does not stop the others.
Choices choose_kernels(const sources::Workload& workload, const Arguments& arguments);

// "the winner", "the given config" or "the untuned first choice".
std::string choice_text(search::Choice choice);

}  // namespace tilehound::cli
