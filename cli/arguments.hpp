// The command line, parsed and checked.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "evolve_arguments.hpp"
#include "output.hpp"
#include "search/tune.hpp"
#include "search_arguments.hpp"
#include "sources/sources.hpp"

namespace tilehound::cli {

enum class Exit { kDone = 0, kFailed = 1, kBadInput = 2, kCannotStart = 126, kNoSuchProgram = 127 };

struct Arguments {
  Exit (*command)(const Arguments&) = nullptr;  // Null if help or the version was asked for, and printed.
  std::string command_line;                     // Quoted as a shell would need it.
  Format format = Format::kTable;
  std::filesystem::path database;
  bool database_given = false;  // By --db.

  std::vector<std::string> sources;
  sources::Options source_options;

  std::optional<Objective> objective;  // Nothing without --mode.
  bool gap_given = false;
  Constraints constraints;  // Also in `objective`, if there is one.
  std::string gpu;          // Empty without --gpu.
  int device = 0;
  int jobs = 0;

  int candidates = search::TuneOptions{}.candidates;
  bool force = false;
  std::optional<search::Seconds> budget;
  int top = 5;
  std::vector<std::string> configs;
  std::vector<std::string> families;
  std::string show;  // Empty without --show.
  bool ladder = false;
  std::filesystem::path output;
  bool measurements = false;
  std::filesystem::path pack;
  std::filesystem::path report;      // Empty without --report.
  std::filesystem::path record;      // Empty without --record.
  std::vector<std::string> program;  // With its arguments.
  EvolveArguments evolve;
  SearchArguments search;

  Objective objective_or_default() const { return objective.value_or(Objective{.constraints = constraints}); }
};

// Throws Cause::kBadInput.
Arguments parse_arguments(int argc, const char* const* argv);

}  // namespace tilehound::cli
