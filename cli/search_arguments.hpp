// The part of the command line that says how to search, where, and what to learn from.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "search/reward.hpp"
#include "search/strategy.hpp"

namespace CLI {
class App;
}

namespace tilehound::cli {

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

void add_strategy_options(CLI::App& command, SearchArguments& arguments);
void add_reward_option(CLI::App& command, SearchArguments& arguments);
void add_shard_option(CLI::App& command, SearchArguments& arguments);
void add_tune_options(CLI::App& command, SearchArguments& arguments);
void add_train_options(CLI::App& command, SearchArguments& arguments);

// Takes "2000candidates" from --budget. False if the text is of another unit.
bool take_candidate_budget(std::string_view text, SearchArguments& arguments);

// Reads the policy, if the strategy needs one.
search::StrategyOptions strategy_options(const SearchArguments& arguments);

// The GPUs that --devices names, of `present`. Throws Cause::kBadInput.
std::vector<int> parse_devices(std::string_view text, int present);

// Shards take turns along the entries from the heaviest down, so that they are about equally long.
void keep_shard(std::vector<sources::Entry>& entries, Shard shard);

}  // namespace tilehound::cli
