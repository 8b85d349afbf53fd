// Makes the tables, the policy and the winners in data/, and scores strategies. See docs/search.md.
#include <CLI/CLI.hpp>
#include <csignal>
#include <iostream>
#include <nlohmann/json.hpp>
#include <random>
#include <thread>

#include "base/error.hpp"
#include "base/files.hpp"
#include "db/database.hpp"
#include "jit/compiler.hpp"
#include "jit/pool.hpp"
#include "policy/shipped.hpp"
#include "quality.hpp"
#include "remake.hpp"
#include "scores.hpp"
#include "wide.hpp"

namespace tilehound::search {
namespace {

constexpr int kRandomSeeds = 5;

struct Settings {
  std::string table;
  std::vector<std::string> files;
  std::string given;
  std::string database = cache_folder() / "remake.db";
  double seconds = RemakeOptions{}.budget.count();
  int jobs = static_cast<int>(std::thread::hardware_concurrency()) - 2;
  size_t ranked = WideOptions{}.ranked;
  size_t random = WideOptions{}.random;
};

volatile std::sig_atomic_t interrupted = 0;

// {"gemm:m=...": ["hopper:...", ...]}
std::map<std::string, std::vector<Config>> read_lists(const std::string& path) {
  std::map<std::string, std::vector<Config>> lists;
  if (path.empty()) return lists;
  const auto stored = nlohmann::json::parse(read_file(path));
  for (const auto& [problem, texts] : stored.items()) {
    for (const std::string text : texts) {
      if (const std::optional<Config> config = known_config(text)) lists[problem].push_back(*config);
    }
  }
  return lists;
}

// The median number of configs of each origin.
void print_widths(const Table& table) {
  std::cout << formatted(
      "{} of {} problems have a winner\n",
      std::ranges::count_if(table.sheets, [](const Sheet& sheet) { return sheet.winner.has_value(); }),
      table.sheets.size());
  if (table.sheets.empty()) return;
  for (const auto& [origin, name] : {std::pair{Origin::kModel, "the model's"},
                                     {Origin::kRandom, "random"},
                                     {Origin::kNeighbour, "neighbours"},
                                     {Origin::kGiven, "given"}}) {
    std::vector<int64_t> counts;
    for (const Sheet& sheet : table.sheets)
      counts.push_back(std::ranges::count(sheet.timings, origin, &Timing::origin));
    std::ranges::sort(counts);
    std::cout << formatted("{}: {} to {}, median {}\n", name, counts.at(0), counts.back(),
                           counts[counts.size() / 2]);
  }
}

void print_line(const std::string& line) { std::cout << line << std::endl; }

// The GPU, the compilers, and Ctrl-C.
struct Machine {
  Machine(const Settings& settings, std::chrono::milliseconds time_limit)
      : referee(referee::start_referee({.time_limit = time_limit, .warn = print_line})), pool(settings.jobs) {
    for (const int signal : {SIGINT, SIGTERM}) std::signal(signal, [](int) { interrupted = 1; });
  }

  std::unique_ptr<referee::Referee> referee;
  jit::CompilePool pool;
  Host host{.compile = [this](const jit::Program& program) { return pool.submit(program); },
            .is_cached = jit::is_cached,
            .interrupted = [] { return interrupted != 0; }};
};

void remake_data(const Settings& settings) {
  // The checks need the usual time limit, as they compile kernels of their own.
  Machine machine(settings, referee::Options{}.time_limit);
  const RemakeOptions options{.data = settings.table,
                              .database = settings.database,
                              .budget = Seconds{settings.seconds},
                              .note = print_line};
  if (!remake(options, *machine.referee, machine.host))
    fail(Cause::kUnavailable, "{}",
         interrupted != 0 ? "interrupted; run it again to go on"
                          : "a first guess or a layer failed, as told above");
}

void score(const Settings& settings) {
  const std::filesystem::path data = settings.table;
  if (settings.files.empty()) {
    std::cout << write_scores(data, policy::read_policy(data / "shipped/policy.json"));
  } else {
    policy::Policy policy = policy::read_policy(settings.files[0]);
    std::cout << score_tables(data, policy);
  }
}

void record(const Settings& settings) {
  const sources::Workload workload = sources::read(settings.files, {});
  if (!workload.errors.empty()) fail(Cause::kBadInput, "{}", workload.errors[0]);
  Machine machine(settings, std::chrono::seconds{2});
  Table table = open_table(settings.table, mapped(workload.entries, &sources::Entry::problem),
                           machine.referee->device());
  const Strategy by_policy{Method::kPolicy, std::make_shared<policy::Policy>(policy::default_policy())};
  const WideOptions options{.ranked = settings.ranked,
                            .random = settings.random,
                            .given = read_lists(settings.given),
                            .scored = {{by_policy, 1}, {by_policy, 8}, {Strategy{Method::kModel}, 1}},
                            .budget = Seconds{settings.seconds},
                            .save = [&] { write_table(settings.table, table); },
                            .warn = print_line};
  search_widely(sheets_of(table), options, *machine.referee, machine.host);
  print_widths(table);
}

std::vector<Config> shuffled_random_configs(const Sheet& sheet, int seed) {
  std::vector<Config> configs;
  for (const Timing& timing : sheet.timings) {
    if (timing.origin == Origin::kRandom) configs.push_back(timing.config);
  }
  std::ranges::shuffle(configs, std::mt19937(seed + std::hash<std::string>{}(sheet.problem->text())));
  return configs;
}

void curves(const Settings& settings) {
  const Table table = read_table(settings.table);
  const auto print = [&](std::string_view name, int seed, const auto& search) {
    for (int width = 1; width <= 64; width *= 2) {
      const Quality quality = replayed_quality(search, table, width);
      std::cout << formatted("{},{},{},{:.4f},{:.3f}\n", name, seed, width, quality.share, quality.recorded);
    }
  };

  std::cout << "strategy,seed,candidates,share,recorded\n";
  for (const Method method : {Method::kModel, Method::kRefine, Method::kPolicy})
    print(to_string(method), 0, Strategy{method});
  int number = 0;
  for (const std::string& file : settings.files) {
    const auto policy = std::make_shared<policy::Policy>(policy::read_policy(file));
    print("policy", ++number, Strategy{Method::kPolicy, policy});
  }
  for (int seed = 0; seed < kRandomSeeds; ++seed) {
    print("random", seed, [&](const Sheet& sheet) { return shuffled_random_configs(sheet, seed); });
  }
  if (auto lists = read_lists(settings.given); !lists.empty()) {
    print("given", 0, [&](const Sheet& sheet) { return lists[sheet.problem->text()]; });
  }
}

// What the runtime pays, once, for a problem that it has no winner for.
void time_first_guesses(const Settings& settings) {
  const policy::Policy& policy = policy::serving_policy().policy;
  std::vector<double> times;
  for (const Sheet& sheet : read_table(settings.table).sheets) {
    const Seconds start = steady_time();
    policy::first_choices(policy, *sheet.problem, sheet.target, 1);
    times.push_back(1e3 * (steady_time() - start).count());
  }
  std::ranges::sort(times);
  std::cout << formatted(
      "a first guess takes {:.2f} ms at the median, {:.2f} at the 99th percentile and {:.2f} at most\n",
      times.at(times.size() / 2), times[times.size() * 99 / 100], times.back());
}

// A later database's winner replaces an earlier one's.
void ship(const Settings& settings) {
  std::vector<db::Winner> winners;
  for (const std::string& file : settings.files)
    std::ranges::move(db::Database(file, db::Database::Access::kRead).winners(), std::back_inserter(winners));
  print_line(formatted("{} winners", ship_winners(settings.table, winners)));
}

int run_study(int argc, char** argv) {
  Settings settings;
  CLI::App app("Records wide searches, and scores strategies against them.");
  app.require_subcommand(1);
  const auto add = [&](const char* name, const char* help, void (*run)(const Settings&),
                       const char* first = "TABLE") {
    CLI::App* command = app.add_subcommand(name, help)->callback([&settings, run] { run(settings); });
    command->add_option(first, settings.table)->required();
    return command;
  };
  CLI::App* command =
      add("remake", "Record, train, score and tune on the GPU, or go on doing so", remake_data, "DATA");
  command->add_option("--seconds", settings.seconds)->check(CLI::PositiveNumber)->capture_default_str();
  command->add_option("--jobs", settings.jobs, "Compilers")->check(CLI::PositiveNumber);
  command->add_option("--db", settings.database, "Where the layers are tuned")->capture_default_str();

  add("score", "Write the scores and accuracies of the folder's policy, or print another's", score, "DATA")
      ->add_option("POLICY", settings.files)
      ->expected(0, 1);

  command = add("record", "Search widely on the GPU, or go on doing so", record);
  command->add_option("SOURCE", settings.files)->required();
  command->add_option("--seconds", settings.seconds)->check(CLI::PositiveNumber);
  command->add_option("--ranked", settings.ranked, "How many of the cost model's configs");
  command->add_option("--random", settings.random, "How many random configs");
  command->add_option("--given", settings.given, "More configs to time: a JSON list for each problem");

  command = add("curves", "Replay the strategies at widths from 1 to 64", curves);
  command->add_option("POLICY", settings.files, "Policies to replay besides the shipped one");
  command->add_option("--given", settings.given, "Another proposer's choices, as for record");

  add("time", "Time the first guess for each of the table's problems", time_first_guesses);
  add("ship", "Add the winners of databases to a folder such as data/shipped", ship, "FOLDER")
      ->add_option("DATABASE", settings.files)
      ->required();
  CLI11_PARSE(app, argc, argv);
  return 0;
}

}  // namespace
}  // namespace tilehound::search

int main(int argc, char** argv) {
  const std::string_view command = argc > 1 ? argv[1] : "";
  if (command == tilehound::referee::kWorkerCommand) return tilehound::referee::run_worker();
  if (command == tilehound::jit::kCompileWorkerCommand) return tilehound::jit::run_compile_worker();
  try {
    return tilehound::search::run_study(argc, argv);
  } catch (const std::exception& error) {
    std::cerr << "study: " << error.what() << '\n';
    return 1;
  }
}
