// The command line, parsed and checked.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "evolve/agent.hpp"
#include "output.hpp"
#include "search/tune.hpp"
#include "sources/sources.hpp"

namespace tilehound::cli {

enum class Exit { kDone = 0, kFailed = 1, kBadInput = 2, kCannotStart = 126, kNoSuchProgram = 127 };

struct Shard {
  size_t index = 0;  // Less than `count`.
  size_t count = 1;
};

struct SearchArguments {
  search::Method method = search::kDefaultMethod;
  std::filesystem::path policy;  // Empty without --policy.
  unsigned seed = 0;
  std::optional<search::Reward> reward;
  int64_t total_candidates = 0;

  Shard shard;
  std::string devices;           // Empty without --devices.
  std::filesystem::path replay;  // Empty without --replay.

  std::vector<std::string> files;  // To train on, or to merge.
  std::filesystem::path validation;
  int passes = 0;
  bool fresh = false;
};

struct EvolveArguments {
  std::filesystem::path workspace = ".";
  std::string author;

  std::string name;
  std::string from;
  std::vector<std::string> held_out;
  std::vector<std::string> notes;

  std::string note;
  std::string batch;
  std::string out;
  bool exam = false;
  std::optional<int> chosen_try;
  std::vector<std::string> words;  // A tool's name, and its NAME=VALUE arguments.

  evolve::AgentOptions agent{.reply_tokens = 0};  // 0 until it is given.
  std::string key_variable;
};

struct Arguments;
using Command = Exit (*)(const Arguments&);

struct Arguments {
  Command command = nullptr;  // Null if help or the version was asked for, and printed.
  std::string command_line;   // Quoted as a shell would need it.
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
