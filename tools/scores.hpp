// The folder `data`: its tables, and what follows from them with no GPU.
#pragma once

#include <filesystem>

#include "db/database.hpp"
#include "policy/policy.hpp"
#include "search/table.hpp"

namespace tilehound::search {

enum class Use { kPractice, kHeldOut };

// Those under `data`/search, in order. One is held out if it is wide.json.gz, or ends in held-out.json.gz.
std::vector<std::filesystem::path> table_files(const std::filesystem::path& data, Use use);

// All practice tables as one, without any problem that some table holds out.
Table read_practice(const std::filesystem::path& data);

// Replays each held-out table's problems that have a winner, and gives a row of CSV for each table. The
// policy gets the accuracies that they show.
std::string score_tables(const std::filesystem::path& data, policy::Policy& policy);

// Writes those rows into search/scores.csv, and the accuracies into shipped/accuracy.json. Returns the rows.
std::string write_scores(const std::filesystem::path& data, policy::Policy policy);

// Adds them to their GPU models' files in `folder`, in the place of any for the same problem. Lines whose
// configs no longer run are dropped. Returns how many winners were taken.
size_t ship_winners(const std::filesystem::path& folder, const std::vector<db::Winner>& winners);

}  // namespace tilehound::search
