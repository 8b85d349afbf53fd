#include "inputs.hpp"

#include <algorithm>
#include <numeric>
#include <set>

#include "base/error.hpp"
#include "console.hpp"
#include "evolve/adopt.hpp"
#include "gpu/driver.hpp"
#include "ops/operation.hpp"

namespace tilehound::cli {
namespace {

// What is not given stands for anything: --mode server alone, for every gap and all constraints.
bool is_wanted_objective(const std::string& stored, const Arguments& arguments) {
  if (!arguments.objective && !arguments.constraints.any()) return true;
  const Objective objective = parse_objective(stored);
  if (arguments.search.reward) return objective == arguments.search.reward->objective;
  if (arguments.constraints.any() && objective.constraints != arguments.constraints) return false;
  if (!arguments.objective) return true;
  return objective.mode == arguments.objective->mode &&
         (!arguments.gap_given || objective.gap_us == arguments.objective->gap_us);
}

// A database may hold results from a GPU that has no short name.
std::string stored_gpu_name(const std::string& typed, const std::vector<db::Winner>& winners) {
  const auto has_it = [&](const db::Winner& winner) { return winner.key.gpu == typed; };
  return std::ranges::any_of(winners, has_it) ? typed : gpu::named_device(typed).name;
}

// Shards take turns along the entries from the heaviest down, so that they are about equally long.
void keep_shard(std::vector<sources::Entry>& entries, Shard shard) {
  if (shard.count == 1) return;
  std::set<std::pair<double, std::string>> by_weight;
  for (const sources::Entry& entry : entries)
    by_weight.emplace(-entry.problem->flops(), entry.problem->text());
  std::set<std::string> own;
  size_t place = 0;
  for (const auto& [weight, text] : by_weight) {
    if (place++ % shard.count == shard.index) own.insert(text);
  }
  std::erase_if(entries, [&](const sources::Entry& entry) { return !own.contains(entry.problem->text()); });
}

// Experts, their routing and the gradients of their weights have kernels only for Hopper.
bool has_kernels(const Problem& problem, const Arguments& arguments) {
  const Objective objective = arguments.objective_or_default();
  return arguments.search.replay.empty() && arguments.families.empty() &&
         can_be_constrained(problem, objective) &&
         (objective.constraints.sms == 0 || problem.operation().name != "moe") &&
         device_to_predict_for(arguments).compute == 90;
}

}  // namespace

sources::Workload read_workload(const Arguments& arguments) {
  if (arguments.sources.empty()) return {};
  sources::Options options = arguments.source_options;
  std::map<const Operation*, bool> known;  // Asking the driver takes time.
  options.has_kernels = [&](const Problem& problem) {
    const auto [place, is_new] = known.try_emplace(&problem.operation());
    if (is_new) place->second = has_kernels(problem, arguments);
    return place->second;
  };
  sources::Workload workload = sources::read(arguments.sources, options);
  for (const std::string& error : workload.errors) note(error);
  for (const std::string& warning : workload.warnings) note(warning);
  for (const sources::Unsupported& problem : workload.unsupported) {
    note(formatted("unsupported: {}: {}", fields_text(problem.fields), problem.reason));
  }
  if (const std::optional<search::Reward>& reward = arguments.search.reward) {
    for (const std::string& weight : unused_weights(*reward, workload.entries)) {
      note(formatted("the reward's weight {} is for none of these problems", weight));
    }
  }
  const size_t all = workload.entries.size();
  keep_shard(workload.entries, arguments.search.shard);
  workload.in_other_shards = all - workload.entries.size();
  return workload;
}

Exit exit_status(const sources::Workload& workload, Exit status) {
  return workload.errors.empty() ? status : Exit::kBadInput;
}

Exit exit_status(const Error& error) {
  return error.cause() == Cause::kBadInput ? Exit::kBadInput : Exit::kFailed;
}

FamilySet load_families(const Arguments& arguments) {
  FamilySet families{.named = evolve::load_adopted_families(note), .only = !arguments.families.empty()};
  if (families.only) families.named.clear();
  for (const std::string& name : arguments.families) {
    const bool is_folder =
        name.find('/') != std::string::npos || std::filesystem::exists(name + "/family.json");
    if (is_folder && !std::filesystem::exists(name + "/family.json")) {
      fail(Cause::kBadInput, "--family is {}, which has no family.json", name);
    }
    const Family& family = is_folder ? load_family(name) : find_family(name);
    if (std::ranges::count(families.named, family.name, &Family::name) > 0) {
      fail(Cause::kBadInput, "--family gives two families named {}; each needs its own name in family.json",
           family.name);
    }
    families.named.push_back(&family);
  }
  return families;
}

std::string why_no_gpu() {
  if (gpu::gpu_present()) return "";
  try {
    gpu::driver();
  } catch (const Error& error) {
    return error.what();
  }
  return "the driver sees none";
}

void require_gpu(std::string_view work) {
  if (const std::string why = why_no_gpu(); !why.empty())
    fail(Cause::kUnavailable, "{} needs a GPU, and there is no GPU here: {}", work, why);
}

std::unique_ptr<referee::Referee> start_referee(const Arguments& arguments, std::string_view command) {
  require_gpu(command);
  return referee::start_referee({.gpu = arguments.device, .warn = note});
}

gpu::Device device_to_predict_for(const Arguments& arguments) {
  if (!arguments.gpu.empty()) return gpu::named_device(arguments.gpu);
  return gpu::gpu_present() ? gpu::query_device(arguments.device) : gpu::named_device("h100");
}

std::unique_ptr<db::Database> open_existing(const Arguments& arguments) {
  // A path that cannot be examined is left to Database, which says why.
  std::error_code error;
  if (!std::filesystem::exists(arguments.database, error) && !error) return nullptr;
  if (std::filesystem::file_size(arguments.database, error) == 0) return nullptr;
  return std::make_unique<db::Database>(arguments.database, db::Database::Access::kRead);
}

std::string winner_count_text(const db::Database& database) {
  const std::vector<db::Winner> winners = database.winners();
  const size_t replayed =
      std::ranges::count_if(winners, [](const db::Winner& each) { return db::is_replay(each.key.gpu); });
  const std::string measured = counted(winners.size() - replayed, "winner");
  if (replayed == 0) return measured;
  return (replayed == winners.size() ? "" : measured + " and ") + counted(replayed, "replayed winner");
}

std::vector<db::Winner> selected_winners(const db::Database* database, const sources::Workload& workload,
                                         const Arguments& arguments) {
  if (database == nullptr) return {};
  std::set<std::string> problems;
  for (const sources::Entry& entry : workload.entries) problems.insert(entry.problem->text());
  std::vector<db::Winner> winners = database->winners();
  const std::string gpu = arguments.gpu.empty() ? "" : stored_gpu_name(arguments.gpu, winners);
  std::erase_if(winners, [&](const db::Winner& winner) {
    return (!arguments.sources.empty() && !problems.contains(winner.key.problem)) ||
           (!gpu.empty() && winner.key.gpu != gpu) || !is_wanted_objective(winner.key.objective, arguments);
  });
  return winners;
}

std::vector<sources::Entry> without_winner(const sources::Workload& workload,
                                           const std::vector<db::Winner>& winners) {
  std::set<std::string> won;
  for (const db::Winner& winner : winners) won.insert(winner.key.problem);
  std::vector<sources::Entry> rest = workload.entries;
  std::erase_if(rest, [&](const sources::Entry& entry) { return won.contains(entry.problem->text()); });
  return rest;
}

search::Table read_tables(const std::vector<std::string>& files) {
  search::Table all;
  for (const std::string& file : files) {
    search::Table table = search::read_table(file);
    if (table.skipped > 0)
      note(formatted("{}: skipped {}; first, {}", file, counted(table.skipped, "measurement"),
                     table.why_skipped));
    std::ranges::move(table.sheets, std::back_inserter(all.sheets));
  }
  return all;
}

search::Strategy read_strategy(const SearchArguments& arguments) {
  search::Strategy options{.method = arguments.method, .seed = arguments.seed};
  if (arguments.method == search::Method::kPolicy) {
    options.policy = std::make_shared<policy::Policy>(
        arguments.policy.empty() ? policy::default_policy() : policy::read_policy(arguments.policy));
  } else if (!arguments.policy.empty()) {
    fail(Cause::kBadInput, "--policy needs --strategy policy");
  }
  return options;
}

std::vector<int> parse_devices(std::string_view text, int present) {
  std::vector<int> devices;
  if (text == "all") {
    devices.resize(present);
    std::iota(devices.begin(), devices.end(), 0);
    return devices;
  }
  for (const std::string_view word : split(text, ',')) {
    const int device = parse_number<int>("a GPU in --devices", word);
    if (device < 0 || device >= present)
      fail(Cause::kBadInput, "--devices has {}; the GPUs here are 0 to {}", device, present - 1);
    if (std::ranges::count(devices, device) > 0) fail(Cause::kBadInput, "--devices has {} twice", device);
    devices.push_back(device);
  }
  return devices;
}

}  // namespace tilehound::cli
