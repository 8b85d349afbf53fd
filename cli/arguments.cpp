#include "arguments.hpp"

#include <sched.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <charconv>
#include <cmath>
#include <fstream>

#include "base/error.hpp"
#include "commands.hpp"
#include "gemm/launch.h"

namespace tilehound::cli {
namespace {

using search::Seconds;

constexpr int kMostCandidates = 4096;
constexpr int kMostJobs = 256;
constexpr int kMostDevices = 1024;
constexpr Seconds kLongestGap{1};
constexpr Seconds kLongestBudget = std::chrono::hours{1000};

Seconds parse_duration(std::string_view option, std::string_view text) {
  constexpr std::pair<std::string_view, double> kUnits[] = {
      {"us", 1e-6}, {"ms", 1e-3}, {"s", 1}, {"m", 60}, {"h", 3600}};
  double number = -1;
  const char* end = std::from_chars(text.begin(), text.end(), number, std::chars_format::fixed).ptr;
  const std::string_view unit(end, text.end());
  if (std::isfinite(number) && number >= 0) {
    if (number == 0 && unit.empty()) return Seconds{0};
    for (const auto& [name, seconds] : kUnits) {
      if (unit == name) return Seconds{number * seconds};
    }
  }
  fail(Cause::kBadInput, "{} is \"{}\"; expected a number and a unit, such as 500us, 5ms, 90s, 10m or 1h",
       option, text);
}

// A container may see every core of its host, and have a quota of a few.
int usable_cores() {
  cpu_set_t allowed;
  int64_t cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : kMostJobs;
  int64_t quota = 0;
  int64_t period = 0;
  if (std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period && period > 0) {
    cores = std::min(cores, quota / period);
  }
  return static_cast<int>(cores);
}

std::string shell_quoted(std::string_view word) {
  const auto is_plain = [](unsigned char c) {
    return std::isalnum(c) != 0 ||
           std::string_view("+,-./:=_").find(static_cast<char>(c)) != std::string::npos;
  };
  if (!word.empty() && std::ranges::all_of(word, is_plain)) return std::string(word);
  std::string quoted = "'";
  for (const char c : word) quoted += c == '\'' ? std::string("'\\''") : std::string(1, c);
  return quoted + "'";
}

class Parser {
 public:
  Parser() {
    app_.set_version_flag("--version", "tilehound " TILEHOUND_VERSION);
    app_.require_subcommand(0, 1);
    app_.footer(
        "A SOURCE is MxNxK, attention:FIELDS, suite:NAME, or a file or model folder. COMMAND --help lists a "
        "command's "
        "options.");
    add_common_options(app_);
    add_tune();
    add_train();
    add_shapes_and_plan();
    add_bench_and_verify();
    add_explain_and_emit();
    add_run();
    add_database_commands();
    add_evolve();
    add_device_option(
        add_command(app_, "doctor", "Show what is installed and what is missing", doctor_command));
  }

  Arguments parse(int argc, const char* const* argv) {
    // What follows `run --` is the program's, and goes to it exactly as it is.
    const auto* const end = argv + argc;
    const auto* dashes = std::find(argv, end, std::string_view("--"));
    if (std::find(argv, dashes, std::string_view("run")) == dashes) dashes = end;
    try {
      app_.parse(static_cast<int>(dashes - argv), argv);
    } catch (const CLI::Success& request) {
      app_.exit(request);
      return {};
    } catch (const CLI::ParseError& error) {
      const bool lacks_dashes = app_.got_subcommand("run") && dashes == end;
      fail(Cause::kBadInput, "{}; {}", error.what(),
           lacks_dashes ? "put -- before the program" : "see tilehound --help");
    }
    if (arguments_.command == nullptr) fail(Cause::kBadInput, "expected a command\n\n{}", app_.help());

    if (dashes != end) {
      auto& words = arguments_.command == run_command ? arguments_.program : arguments_.sources;
      words.insert(words.end(), dashes + 1, end);
    }
    arguments_.command_line = "tilehound";
    for (int i = 1; i < argc; ++i) arguments_.command_line += " " + shell_quoted(argv[i]);
    convert_options();
    convert_objective();
    return arguments_;
  }

 private:
  CLI::App& add_command(CLI::App& parent, const char* name, const char* help, Exit (*run)(const Arguments&)) {
    CLI::App& command = *parent.add_subcommand(name, help);
    command.callback([this, run] { arguments_.command = run; });
    command.footer("");
    add_common_options(command);
    return command;
  }

  static CLI::Option* add_text(CLI::App& command, const char* name, const char* placeholder,
                               std::optional<std::string>& value, const char* help) {
    return command
        .add_option_function<std::string>(
            name, [&value](const std::string& text) { value = text; }, help)
        ->type_name(placeholder);
  }

  static void add_number(CLI::App& command, const char* name, int& value, int least, int most,
                         const char* help) {
    command.add_option(name, value, help)->check(CLI::Range(least, most).description(""))->type_name("N");
  }

  void add_common_options(CLI::App& command) {
    add_text(command, "--db", "FILE", database_,
             "The database or pack (default: TILEHOUND_DB, else in the cache)");
    command.add_flag("--json", json_, "Print one JSON array");
    command.add_flag("--csv", csv_, "Print CSV");
  }

  void add_sources(CLI::App& command, bool required) {
    sources::Options& options = arguments_.source_options;
    command
        .add_option("SOURCE", arguments_.sources,
                    "MxNxK, attention:FIELDS, suite:NAME, or a file or model folder")
        ->required(required);
    command.add_option("--dtype", options.dtype,
                       "The inputs' type: f16 (default), bf16, f32, tf32, e4m3 or e5m2");
    command.add_option("--out-dtype", options.out_dtype,
                       "The output's type (default: the inputs', or bf16 for FP8)");
    command.add_option("--layout", options.layout, "tn (default), nn, nt or tt");
    command.add_option(
        "--epilogue", options.epilogue,
        "Steps such as bias+gelu_tanh or swiglu, or an expression such as 'silu(acc + bias) + residual'");
    command.add_option("--scales", options.scales, "FP8's scales: tensor (default), row or block");
    command.add_option("--accumulate", options.accumulate, "FP8's sums: accurate (default) or fast");
    add_number(command, "--groups", options.groups, 1, kMaxGroups, "Share M's rows among this many weights");
    add_text(command, "--tokens", "LIST", tokens_, "A model's token counts: 1,16,512 or serving");
    add_number(command, "--tp", options.tensor_parallel, 1, kMostDevices, "A model's tensor-parallel degree");
    command.add_flag("--training", options.training, "Add both gradients");
    command.add_flag("--separate-layers", options.separate_layers, "Do not fuse a model's projections");
    command.add_flag("--attention", options.attention, "Add a model's attention");
    add_text(command, "--context", "LIST", contexts_, "The same, with these cache lengths (default 4096)");
  }

  void add_mode(CLI::App& command, const char* help = "mixed (default), offline or server") {
    add_text(command, "--mode", "MODE", mode_, help);
    add_text(command, "--gap", "TIME", gap_, "Mean idle time before a call in server mode (default 5ms)");
    add_constraints(command);
    add_reward_option(command, arguments_.search);
  }

  void add_constraints(CLI::App& command) {
    add_number(command, "--sms", arguments_.constraints.sms, 1, kMostSms,
               "Kernels that occupy at most this many SMs");
    command.add_flag("--batch-invariant", arguments_.constraints.batch_invariant,
                     "Kernels with which a row's bits do not depend on the token count");
  }

  void add_gpu_option(CLI::App& command, const char* help) {
    command.add_option("--gpu", arguments_.gpu, help)->type_name("NAME");
  }

  void add_device_option(CLI::App& command) {
    add_number(command, "--device", arguments_.device, 0, kMostDevices,
               "The index of the GPU to use (default 0)");
  }

  void add_jobs_option(CLI::App& command) {
    add_number(command, "--jobs", arguments_.jobs, 1, kMostJobs,
               "Compilers at once (default: cores minus two)");
  }

  void add_report_option(CLI::App& command) {
    add_text(command, "--report", "FILE.html", report_, "Also write the results as a web page");
  }

  void add_family_option(CLI::App& command,
                         const char* help = "Only this family: a folder or a name; may be repeated") {
    command.add_option("--family", arguments_.families, help)->allow_extra_args(false)->type_name("DIR");
  }

  void add_evolve() {
    const auto problems = [this](CLI::App& command) {
      add_sources(command, true);
      add_mode(command);
      add_gpu_option(command, "The GPU to compile for (default: this machine's, else h100)");
      add_family_option(command,
                        "The family to start from: a folder or a name (default: the first choice's)");
      add_number(command, "--candidates", arguments_.candidates, 1, kMostCandidates,
                 "Kernels to try for each problem when a version's knobs are tuned (default 32)");
    };
    const auto machine = [this](CLI::App& command) {
      add_device_option(command);
      add_jobs_option(command);
    };
    const auto budget = [this](CLI::App& command) {
      add_text(command, "--budget", "TIME", budget_, "Start nothing more after this long, such as 90s or 2h");
    };
    add_evolve_commands(app_, arguments_.evolve,
                        {std::bind_front(&Parser::add_command, this), problems, machine, budget});
  }

  void add_tune() {
    CLI::App& tune =
        add_command(app_, "tune", "Search for the fastest kernels, verify and store them", tune_command);
    add_sources(tune, true);
    add_mode(tune);
    add_family_option(tune);
    add_text(tune, "--budget", "TIME", budget_, "Stop after 90s, 10m or 1h, or after 2000candidates in all");
    add_number(tune, "--candidates", arguments_.candidates, 1, kMostCandidates,
               "Kernels to try for each problem (default 32)");
    tune.add_flag("--force", arguments_.force, "Measure again what is stored already");
    add_gpu_option(tune, "With no GPU here, the one to predict for (default h100)");
    add_device_option(tune);
    add_jobs_option(tune);
    add_report_option(tune);
    add_tune_options(tune, arguments_.search);
    add_shard_option(tune, arguments_.search);
  }

  void add_train() {
    CLI::App& train =
        add_command(app_, "train", "Improve the policy: on a GPU, or from measurements", train_command);
    add_sources(train, false);
    add_mode(train);
    add_train_options(train, arguments_.search);
    add_text(train, "--budget", "TIME", budget_, "Stop after this long, such as 90s, 10m or 1h");
    add_device_option(train);
    add_jobs_option(train);
  }

  void add_shapes_and_plan() {
    CLI::App& shapes = add_command(app_, "shapes", "Show the problems that the sources hold", shapes_command);
    add_sources(shapes, true);
    add_shard_option(shapes, arguments_.search);

    CLI::App& plan = add_command(app_, "plan", "Rank configs; needs no GPU", plan_command);
    add_sources(plan, true);
    add_mode(plan);
    add_family_option(plan);
    add_strategy_options(plan, arguments_.search);
    add_shard_option(plan, arguments_.search);
    add_number(plan, "--top", arguments_.top, 1, kMostCandidates, "Configs for each problem (default 5)");
    add_gpu_option(plan, "The GPU to rank for (default: this machine's, else h100)");
    add_device_option(plan);
  }

  void add_bench_and_verify() {
    CLI::App& bench = add_command(app_, "bench", "Measure the best known kernels afresh", bench_command);
    add_sources(bench, true);
    add_mode(bench);
    add_family_option(bench);
    add_strategy_options(bench, arguments_.search);
    add_shard_option(bench, arguments_.search);
    bench.add_option("--config", arguments_.configs, "Measure this config instead; may be repeated")
        ->allow_extra_args(false);
    add_device_option(bench);
    add_jobs_option(bench);
    add_report_option(bench);

    CLI::App& verify = add_command(app_, "verify", "Check stored winners again", verify_command);
    add_sources(verify, false);
    add_mode(verify, "Only this mode's winners");
    add_family_option(verify);
    add_device_option(verify);
  }

  CLI::App& add_kernel_command(const char* name, const char* help, Exit (*run)(const Arguments&)) {
    CLI::App& command = add_command(app_, name, help, run);
    add_sources(command, true);
    add_mode(command, "Whose winner to prefer: mixed (default), offline or server");
    command.add_option("--config", arguments_.configs, "This config instead of the winner")
        ->expected(1)
        ->allow_extra_args(false);
    add_family_option(command);
    add_gpu_option(command, "The GPU whose kernel to take (default: this machine's, else h100)");
    add_device_option(command);
    add_jobs_option(command);
    return command;
  }

  void add_explain_and_emit() {
    CLI::App& explain = add_kernel_command(
        "explain", "Describe a kernel, or measure what each optimisation buys", explain_command);
    CLI::Option* show = explain.add_option("--show", arguments_.show, "Print its code instead")
                            ->check(CLI::IsMember({"source", "ptx", "sass"}));
    explain
        .add_flag("--ladder", arguments_.ladder,
                  "Climb to it from a naive kernel, one optimisation at a time")
        ->excludes(show);

    CLI::App& emit = add_kernel_command("emit", "Write a kernel as standalone CUDA source, with its launcher",
                                        emit_command);
    emit.add_option("-o,--output", arguments_.output, "The folder to write")->type_name("DIR")->required();
    emit.add_flag("--force", arguments_.force, "Replace files that differ");
  }

  void add_run() {
    CLI::App& run =
        add_command(app_, "run", "Run a program with tuned kernels in place of cuBLAS's", run_command);
    add_text(run, "--record", "FILE.csv", record_, "Add the program's GEMM shapes to this file, for tune");
    add_text(run, "--mode", "MODE", mode_, "Whose winners to prefer: mixed (default), offline or server");
    add_constraints(run);
    run.footer("The program comes last, after two dashes: tilehound run -- python serve.py");
  }

  void add_database_commands() {
    CLI::App& db = *app_.add_subcommand("db", "Look into a database, merge others into it, or export a pack");
    db.require_subcommand(1);
    add_common_options(db);

    CLI::App& list = add_command(db, "list", "Show stored winners", list_command);
    add_sources(list, false);
    list.add_flag("--measurements", arguments_.measurements, "Show the measurements instead");
    add_mode(list, "Only this mode's");
    add_gpu_option(list, "Only this GPU's");

    add_command(db, "merge", "Add other databases' measurements and winners to this one", merge_command)
        .add_option("FILE", arguments_.search.files, "Databases or packs, which stay as they are")
        ->required();

    CLI::App& pack = add_command(db, "export", "Write winners and their kernels to a pack", export_command);
    add_text(pack, "OUT", "FILE", pack_, "The pack to write")->required();
    add_sources(pack, false);
    add_mode(pack, "The mode whose winners to take (default: the only one stored, else mixed)");
    add_gpu_option(pack, "Only this GPU's winners");
    add_jobs_option(pack);
  }

  void convert_options() {
    if (json_ && csv_) fail(Cause::kBadInput, "--json and --csv exclude each other");
    if (json_) arguments_.format = Format::kJson;
    if (csv_) arguments_.format = Format::kCsv;

    if (database_ == "" || pack_ == "" || record_ == "") fail(Cause::kBadInput, "a file's name is empty");
    arguments_.database = database_ ? std::filesystem::path(*database_) : db::default_path();
    arguments_.database_given = database_.has_value();
    arguments_.pack = pack_.value_or("");
    arguments_.record = record_.value_or("");
    arguments_.report = report_.value_or("");
    // The ending keeps a slip from replacing a source or the database.
    if (report_ && !report_->ends_with(".html") && !report_->ends_with(".htm")) {
      fail(Cause::kBadInput, "--report is \"{}\"; expected a file name that ends in .html", *report_);
    }
    if (tokens_) arguments_.source_options.tokens = sources::parse_tokens(*tokens_);
    if (contexts_) {
      arguments_.source_options.attention = true;
      arguments_.source_options.contexts = sources::parse_contexts(*contexts_);
    }
    // The two cores that are left feed the GPU, and run the search.
    if (arguments_.jobs == 0) arguments_.jobs = std::clamp(usable_cores() - 2, 1, kMostJobs);

    if (arguments_.search.method == search::Method::kExhaustive &&
        app_.get_subcommand("tune")->count("--candidates") == 0) {
      arguments_.candidates = kMostCandidates;
    }

    if (!budget_ ||
        (arguments_.command == tune_command && take_candidate_budget(*budget_, arguments_.search)))
      return;
    arguments_.budget = parse_duration("--budget", *budget_);
    if (*arguments_.budget == Seconds{0} || *arguments_.budget > kLongestBudget) {
      fail(Cause::kBadInput, "--budget is {}; expected more than 0 and at most 1000h", *budget_);
    }
  }

  void convert_objective() {
    if (const std::optional<search::Reward>& reward = arguments_.search.reward) {
      arguments_.objective = reward->objective;
      arguments_.constraints = reward->objective.constraints;
      arguments_.gap_given = true;
      arguments_.command_line += " # " + to_json(*reward);
    }
    if (mode_)
      arguments_.objective = Objective{.mode = parse_mode(*mode_), .constraints = arguments_.constraints};
    if (!gap_) return;
    if (!mode_ || arguments_.objective->mode != Mode::kServer)
      fail(Cause::kBadInput, "--gap needs --mode server");
    const Seconds gap = parse_duration("--gap", *gap_);
    if (gap > kLongestGap) fail(Cause::kBadInput, "--gap is {}; expected at most 1s", *gap_);
    arguments_.objective->gap_us =
        static_cast<int>(std::chrono::round<std::chrono::microseconds>(gap).count());
    arguments_.gap_given = true;
  }

  CLI::App app_{"Finds, verifies and stores the fastest GPU kernels for your shapes.", "tilehound"};
  Arguments arguments_;
  // As typed.
  std::optional<std::string> database_, pack_, record_, report_, tokens_, contexts_, mode_, gap_, budget_;
  bool json_ = false;
  bool csv_ = false;
};

}  // namespace

Arguments parse_arguments(int argc, const char* const* argv) { return Parser().parse(argc, argv); }

}  // namespace tilehound::cli
