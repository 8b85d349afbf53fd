#include "search_arguments.hpp"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <numeric>
#include <set>

#include "ops/fields.hpp"

namespace tilehound::cli {
namespace {

template <class Take>
CLI::Option* add_parsed(CLI::App& command, const char* name, const char* placeholder, const char* help,
                        Take take) {
  const auto take_unless_empty = [name, take](const std::string& text) {
    if (text.empty()) fail(Cause::kBadInput, "{} is empty", name);
    take(text);
  };
  return command.add_option_function<std::string>(name, take_unless_empty, help)->type_name(placeholder);
}

CLI::Option* add_file(CLI::App& command, const char* name, std::filesystem::path& path, const char* help) {
  return add_parsed(command, name, "FILE", help, [&path](const std::string& text) { path = text; });
}

void add_seed(CLI::App& command, SearchArguments& arguments) {
  add_parsed(command, "--seed", "N", "For random choices (default 0)",
             [&](const std::string& text) { arguments.seed = parse_number<unsigned>("--seed", text); });
}

// N/N is 0/N, so that arrays may count from 0 or from 1.
Shard parse_shard(std::string_view text) {
  const std::vector<std::string_view> parts = split(text, '/');
  if (parts.size() == 2) {
    const auto index = parse_number<size_t>("--shard's I", parts[0]);
    const auto count = parse_number<size_t>("--shard's N", parts[1]);
    if (count > 0 && index <= count) return {index % count, count};
  }
  fail(Cause::kBadInput, "--shard is \"{}\"; expected I/N, with I from 0 to N-1 or from 1 to N", text);
}

}  // namespace

void add_strategy_options(CLI::App& command, SearchArguments& arguments) {
  static const std::string help = formatted("policy, refine, model, random or exhaustive (default {})",
                                            to_string(search::kDefaultMethod));
  add_parsed(command, "--strategy", "NAME", help.c_str(),
             [&](const std::string& text) { arguments.method = search::parse_method(text); });
  add_file(command, "--policy", arguments.policy,
           "The policy (default: what `train` wrote, else the shipped one)");
  add_seed(command, arguments);
}

void add_reward_option(CLI::App& command, SearchArguments& arguments) {
  add_parsed(command, "--reward", "FILE", "What counts as good, instead of the four options above",
             [&](const std::string& path) { arguments.reward = search::read_reward(path); })
      ->excludes("--mode", "--gap", "--sms", "--batch-invariant");
}

void add_shard_option(CLI::App& command, SearchArguments& arguments) {
  add_parsed(command, "--shard", "I/N", "Only the I-th of N shares of the problems",
             [&](const std::string& text) { arguments.shard = parse_shard(text); });
}

void add_tune_options(CLI::App& command, SearchArguments& arguments) {
  add_strategy_options(command, arguments);
  add_parsed(command, "--devices", "LIST", "Several GPUs of one model: all, or such as 0,1,3",
             [&](const std::string& text) { arguments.devices = text; })
      ->excludes("--device");
  add_file(command, "--replay", arguments.replay, "Take times from these measurements instead of a GPU")
      ->excludes("--devices");
}

void add_train_options(CLI::App& command, SearchArguments& arguments) {
  constexpr int kMostPasses = 100'000;
  command.add_option("--from", arguments.files, "Learn from this database or table; may be repeated")
      ->allow_extra_args(false)
      ->type_name("FILE");
  add_file(command, "--policy", arguments.policy,
           "The policy to resume and write (default: TILEHOUND_POLICY, else in the cache)");
  command.add_flag("--fresh", arguments.fresh, "Start from the cost model alone");
  command.add_option("--passes", arguments.passes, "Over the problems (default: 100 of a table, 2 on a GPU)")
      ->check(CLI::Range(1, kMostPasses).description(""))
      ->type_name("N");
  add_file(command, "--validate", arguments.validation,
           "Score first guesses on this table as training goes on");
  add_seed(command, arguments);
}

bool take_candidate_budget(std::string_view text, SearchArguments& arguments) {
  constexpr std::string_view kUnit = "candidates";
  if (!text.ends_with(kUnit)) return false;
  text.remove_suffix(kUnit.size() + (text.ends_with(" candidates") ? 1 : 0));
  arguments.total_candidates = parse_number<int64_t>("--budget", text);
  if (arguments.total_candidates < 1)
    fail(Cause::kBadInput, "--budget is {} candidates; expected at least 1", text);
  return true;
}

search::StrategyOptions strategy_options(const SearchArguments& arguments) {
  search::StrategyOptions options{.method = arguments.method, .seed = arguments.seed};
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

}  // namespace tilehound::cli
