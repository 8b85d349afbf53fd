// What the arguments name: problems, a GPU, a database and its winners.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "arguments.hpp"
#include "base/error.hpp"
#include "db/database.hpp"
#include "search/table.hpp"

namespace tilehound::cli {

// Reads the sources, and names on standard error what is malformed or unsupported.
sources::Workload read_workload(const Arguments& arguments);

// `status`, unless a source was malformed.
Exit exit_status(const sources::Workload& workload, Exit status);

// Of a command that this error stops, wholly or for one problem.
Exit exit_status(const Error& error);

// Only those of --family, each a folder or a name. Without it, the built-in families and the adopted ones.
FamilySet load_families(const Arguments& arguments);

// Why there is no GPU; empty if there is one.
std::string why_no_gpu();
void require_gpu(std::string_view work);

// On --device. Throws Cause::kUnavailable, naming `command`, if there is no GPU.
std::unique_ptr<referee::Referee> start_referee(const Arguments& arguments, std::string_view command);

// The GPU to predict for: --gpu, else this machine's, else an H100.
gpu::Device device_to_predict_for(const Arguments& arguments);

// For reading. Null if the file is missing or empty.
std::unique_ptr<db::Database> open_existing(const Arguments& arguments);

// "5 winners", "2 replayed winners"
std::string winner_count_text(const db::Database& database);

// The winners that SOURCE, --mode, --gap and --gpu leave. None without a database.
std::vector<db::Winner> selected_winners(const db::Database* database, const sources::Workload& workload,
                                         const Arguments& arguments);

// The workload's problems that none of `winners` is for.
std::vector<sources::Entry> without_winner(const sources::Workload& workload,
                                           const std::vector<db::Winner>& winners);

// All their sheets. What is skipped gets a warning.
search::Table read_tables(const std::vector<std::string>& files);

// Reads the policy, if the strategy needs one.
search::Strategy read_strategy(const SearchArguments& arguments);

// The GPUs that --devices names, of `present`. Throws Cause::kBadInput.
std::vector<int> parse_devices(std::string_view text, int present);

}  // namespace tilehound::cli
