#include "arguments.hpp"

#include <sched.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <charconv>
#include <cmath>
#include <fstream>

#include "base/error.hpp"
#include "base/files.hpp"
#include "commands.hpp"
#include "console.hpp"
#include "gemm/launch.h"
#include "inputs.hpp"
#include "ops/fields.hpp"

namespace tilehound::cli {
namespace {

using search::Seconds;

constexpr int kMostCandidates = 4096;
constexpr int kMostJobs = 256;
constexpr int kMostDevices = 1024;
constexpr int kMostPasses = 100'000;
constexpr int64_t kLargestCount = int64_t{1} << 40;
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

// `take` gets the option's text, which is not empty.
CLI::Option* add_parsed(CLI::App& command, const char* name, const char* placeholder, const std::string& help,
                        const std::function<void(const std::string&)>& take) {
  const auto take_unless_empty = [name, take](const std::string& text) {
    if (text.empty()) fail(Cause::kBadInput, "{} is empty", name);
    take(text);
  };
  return command.add_option_function<std::string>(name, take_unless_empty, help)->type_name(placeholder);
}

template <class Text>
CLI::Option* add_text(CLI::App& command, const char* name, const char* placeholder, Text& value,
                      const char* help) {
  return add_parsed(command, name, placeholder, help, [&value](const std::string& text) { value = text; });
}

template <class Integer>
void add_number(CLI::App& command, const char* name, Integer& value, int64_t least, int64_t most,
                const char* help) {
  command.add_option(name, value, help)->check(CLI::Range(least, most).description(""))->type_name("N");
}

CLI::Option* add_repeated(CLI::App& command, const char* name, const char* placeholder,
                          std::vector<std::string>& values, const char* help) {
  return command.add_option(name, values, help)->allow_extra_args(false)->type_name(placeholder);
}

// Sources that hold no problem leave it nothing to do, and a malformed one decides its status.
template <Exit (*kCommand)(const Arguments&, const sources::Workload&)>
Exit on_workload(const Arguments& arguments) {
  const sources::Workload workload = read_workload(arguments);
  if (arguments.sources.empty() || !workload.entries.empty())
    return exit_status(workload, kCommand(arguments, workload));
  // An array may have more tasks than there are problems.
  const bool sharded = workload.in_other_shards > 0;
  if (workload.errors.empty())
    note(sharded ? "this shard has no problem" : "the sources hold no problem that tilehound can run");
  print({}, arguments.format);
  return exit_status(workload, sharded ? Exit::kDone : Exit::kFailed);
}

// A model's decoding steps are tuned beside its products, wherever generate() would run on them.
Exit tune_with_steps(const Arguments& given) {
  Arguments arguments = given;
  const bool is_plain = given.search.replay.empty() && given.families.empty() &&
                        !given.source_options.training && !given.objective_or_default().constraints.any();
  arguments.source_options.decode_if_any = is_plain && device_to_predict_for(given).compute == 90;
  return on_workload<tune_command>(arguments);
}

// Its rows are the lineage that it leaves.
template <Command kCommand>
Exit with_lineage(const Arguments& arguments) {
  const Exit status = kCommand(arguments);
  if (arguments.format == Format::kTable) return status;
  Arguments without_plot = arguments;
  without_plot.evolve.out.clear();
  evolve_log_command(without_plot);
  return status;
}

class Parser {
 public:
  Parser() {
    app_.set_version_flag("--version", "tilehound " TILEHOUND_VERSION);
    app_.require_subcommand(0, 1);
    app_.footer(
        "A SOURCE is MxNxK, OPERATION:FIELDS, suite:NAME, or a file or model folder. "
        "COMMAND --help lists a command's options.");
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
  CLI::App& add_command(CLI::App& parent, const char* name, const char* help, Command run) {
    CLI::App& command = *parent.add_subcommand(name, help);
    command.callback([this, run] { arguments_.command = run; });
    command.footer("");
    add_common_options(command);
    return command;
  }

  void add_common_options(CLI::App& command) {
    add_text(command, "--db", "FILE", arguments_.database,
             "The database or pack (default: TILEHOUND_DB, else in the cache)");
    command.add_flag("--json", json_, "Print one JSON array");
    command.add_flag("--csv", csv_, "Print CSV");
  }

  void add_sources(CLI::App& command, bool required) {
    sources::Options& options = arguments_.source_options;
    command
        .add_option(
            "SOURCE", arguments_.sources,
            "MxNxK, OPERATION:FIELDS such as moe:experts=8,..., suite:NAME, or a file or model folder")
        ->required(required);
    command.add_option("--dtype", options.dtype,
                       "The inputs' type: f16 (default), bf16, f32, tf32, e4m3 or e5m2");
    command.add_option("--out-dtype", options.out_dtype,
                       "The output's type (default: the inputs', or bf16 for FP8)");
    command.add_option("--layout", options.layout, "tn (default), nn, nt or tt");
    command.add_option(
        "--epilogue", options.epilogue,
        "Steps such as bias+gelu_tanh or swiglu, or an expression such as 'silu(acc + bias) + residual'");
    command.add_option("--scales", options.scales, "FP8's scales: tensor (default), row, block or dynamic");
    command.add_option("--accumulate", options.accumulate, "FP8's sums: accurate (default) or fast");
    add_number(command, "--groups", options.groups, 1, kMaxGroups, "Share M's rows among this many weights");
    add_parsed(command, "--tokens", "LIST", "A model's token counts: 1,16,512 or serving",
               [&](const std::string& text) { options.tokens = sources::parse_tokens(text); });
    add_number(command, "--tp", options.tensor_parallel, 1, kMostDevices, "A model's tensor-parallel degree");
    add_number(command, "--ep", options.expert_parallel, 1, kMaxGroups, "A model's expert-parallel degree");
    command.add_flag("--training", options.training, "Add the gradients of products and of attention");
    command.add_flag("--separate-layers", options.separate_layers, "Do not fuse a model's projections");
    add_parsed(command, "--for", "CALLER", "Read a model as a server (default) or optimize calls it",
               [&](const std::string& text) { options.caller = sources::parse_caller(text); });
    command.add_flag("--trust-remote-code", options.trust_remote_code,
                     "Run the code that comes with a model");
    command.add_flag("--attention", options.attention, "Add a model's attention");
    command.add_flag("--decode", options.decode, "Add a model's whole decoding steps, for up to 64 tokens");
    add_parsed(command, "--context", "LIST",
               "Cache lengths for both (default 4096); alone, it implies --attention",
               [&](const std::string& text) { options.contexts = sources::parse_contexts(text); });
  }

  void add_mode(CLI::App& command, const char* help = "mixed (default), offline or server") {
    add_text(command, "--mode", "MODE", mode_, help);
    add_text(command, "--gap", "TIME", gap_, "Mean idle time before a call in server mode (default 5ms)");
    add_constraints(command);
    add_parsed(command, "--reward", "FILE", "What counts as good, instead of the four options above",
               [this](const std::string& path) { search_.reward = search::read_reward(path); })
        ->excludes("--mode", "--gap", "--sms", "--batch-invariant");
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

  void add_machine_options(CLI::App& command) {
    add_device_option(command);
    add_jobs_option(command);
  }

  void add_jobs_option(CLI::App& command) {
    add_number(command, "--jobs", arguments_.jobs, 1, kMostJobs,
               "Compilers at once (default: cores minus two)");
  }

  void add_report_option(CLI::App& command) {
    add_text(command, "--report", "FILE.html", arguments_.report, "Also write the results as a web page");
  }

  void add_family_option(CLI::App& command,
                         const char* help = "Only this family: a folder or a name; may be repeated") {
    add_repeated(command, "--family", "DIR", arguments_.families, help);
  }

  void add_seed_option(CLI::App& command) {
    add_parsed(command, "--seed", "N", "For random choices (default 0)",
               [this](const std::string& text) { search_.seed = parse_number<unsigned>("--seed", text); });
  }

  void add_shard_option(CLI::App& command) {
    add_parsed(command, "--shard", "I/N", "Only the I-th of N shares of the problems",
               [this](const std::string& text) { search_.shard = parse_shard(text); });
  }

  // One that ranks configs by a strategy.
  CLI::App& add_search_command(const char* name, const char* help, Command run) {
    CLI::App& command = add_command(app_, name, help, run);
    add_sources(command, true);
    add_mode(command);
    add_family_option(command);
    add_parsed(command, "--strategy", "NAME",
               formatted("policy, refine, model, random or exhaustive (default {})",
                         to_string(search::kDefaultMethod)),
               [this](const std::string& text) { search_.method = search::parse_method(text); });
    add_text(command, "--policy", "FILE", search_.policy,
             "The policy (default: what `train` wrote, else the shipped one)");
    add_seed_option(command);
    add_shard_option(command);
    return command;
  }

  void add_tune() {
    CLI::App& tune =
        add_search_command("tune", "Search for the fastest kernels, verify and store them", tune_with_steps);
    add_text(tune, "--budget", "TIME", budget_, "Stop after 90s, 10m or 1h, or after 2000candidates in all");
    add_number(tune, "--candidates", arguments_.candidates, 1, kMostCandidates,
               "Kernels to try for each problem (default 32)");
    tune.add_flag("--force", arguments_.force, "Measure again what is stored already");
    add_gpu_option(tune, "With no GPU here, the one to predict for (default h100)");
    add_machine_options(tune);
    add_report_option(tune);
    add_text(tune, "--devices", "LIST", search_.devices, "Several GPUs of one model: all, or such as 0,1,3")
        ->excludes("--device");
    add_text(tune, "--replay", "FILE", search_.replay, "Take times from these measurements instead of a GPU")
        ->excludes("--devices");
  }

  void add_train() {
    CLI::App& train = add_command(app_, "train", "Improve the policy: on a GPU, or from measurements",
                                  on_workload<train_command>);
    add_sources(train, false);
    add_mode(train);
    add_repeated(train, "--from", "FILE", search_.files,
                 "Learn from this database or table; may be repeated");
    add_text(train, "--policy", "FILE", search_.policy,
             "The policy to resume and write (default: TILEHOUND_POLICY, else in the cache)");
    train.add_flag("--fresh", search_.fresh, "Start from the cost model alone");
    add_number(train, "--passes", search_.passes, 1, kMostPasses,
               "Over the problems (default: 100 of a table, 2 on a GPU)");
    add_text(train, "--validate", "FILE", search_.validation,
             "Score first guesses on this table as training goes on");
    add_seed_option(train);
    add_text(train, "--budget", "TIME", budget_, "Stop after this long, such as 90s, 10m or 1h");
    add_machine_options(train);
  }

  void add_shapes_and_plan() {
    CLI::App& shapes = add_command(app_, "shapes", "Show the problems that the sources hold", shapes_command);
    add_sources(shapes, true);
    add_shard_option(shapes);

    CLI::App& plan = add_search_command("plan", "Rank configs; needs no GPU", on_workload<plan_command>);
    add_number(plan, "--top", arguments_.top, 1, kMostCandidates, "Configs for each problem (default 5)");
    add_gpu_option(plan, "The GPU to rank for (default: this machine's, else h100)");
    add_device_option(plan);
  }

  void add_bench_and_verify() {
    CLI::App& bench =
        add_search_command("bench", "Measure the best known kernels afresh", on_workload<bench_command>);
    add_repeated(bench, "--config", "TEXT", arguments_.configs,
                 "Measure this config instead; may be repeated");
    add_machine_options(bench);
    add_report_option(bench);

    CLI::App& verify = add_command(app_, "verify", "Check stored winners again", on_workload<verify_command>);
    add_sources(verify, false);
    add_mode(verify, "Only this mode's winners");
    add_family_option(verify);
    add_device_option(verify);
  }

  CLI::App& add_kernel_command(const char* name, const char* help, Command run) {
    CLI::App& command = add_command(app_, name, help, run);
    add_sources(command, true);
    add_mode(command, "Whose winner to prefer: mixed (default), offline or server");
    add_repeated(command, "--config", "TEXT", arguments_.configs, "This config instead of the winner")
        ->expected(1);
    add_family_option(command);
    add_gpu_option(command, "The GPU whose kernel to take (default: this machine's, else h100)");
    add_machine_options(command);
    return command;
  }

  void add_explain_and_emit() {
    CLI::App& explain = add_kernel_command(
        "explain", "Describe a kernel, or measure what each optimisation buys", on_workload<explain_command>);
    CLI::Option* show = explain.add_option("--show", arguments_.show, "Print its code instead")
                            ->check(CLI::IsMember({"source", "ptx", "sass"}));
    explain
        .add_flag("--ladder", arguments_.ladder,
                  "Climb to it from a naive kernel, one optimisation at a time")
        ->excludes(show);

    CLI::App& emit = add_kernel_command("emit", "Write a kernel as standalone CUDA source, with its launcher",
                                        on_workload<emit_command>);
    add_text(emit, "-o,--output", "DIR", arguments_.output, "The folder to write")->required();
    emit.add_flag("--force", arguments_.force, "Replace files that differ");
  }

  void add_run() {
    CLI::App& run =
        add_command(app_, "run", "Run a program with tuned kernels in place of cuBLAS's", run_command);
    add_text(run, "--record", "FILE.csv", arguments_.record,
             "Add the program's GEMM shapes to this file, for tune");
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
        .add_option("FILE", search_.files, "Databases or packs, which stay as they are")
        ->required();

    CLI::App& pack =
        add_command(db, "export", "Write winners and their kernels to a pack", on_workload<export_command>);
    add_text(pack, "OUT", "FILE", arguments_.pack, "The pack to write")->required();
    add_sources(pack, false);
    add_mode(pack, "The mode whose winners to take (default: the only one stored, else mixed)");
    add_gpu_option(pack, "Only this GPU's winners");
    add_jobs_option(pack);
  }

  CLI::App& add_workspace_command(CLI::App& parent, const char* name, const char* help, Command run) {
    CLI::App& command = add_command(parent, name, help, run);
    add_text(command, "-w,--workspace", "DIR", evolve_.workspace,
             "The workspace (default: TILEHOUND_WORKSPACE, else .)");
    return command;
  }

  // For a command that makes tries.
  void add_author_options(CLI::App& command) {
    command.add_option("--author", evolve_.author,
                       "Who writes the tries, such as a model (default: TILEHOUND_AUTHOR)");
    add_machine_options(command);
  }

  void add_evolve_init(CLI::App& evolve) {
    CLI::App& init =
        add_workspace_command(evolve, "init", "Make a workspace", with_lineage<evolve_init_command>);
    add_sources(init, true);
    add_mode(init);
    add_gpu_option(init, "The GPU to compile for (default: this machine's, else h100)");
    add_family_option(init, "The family to start from: a folder or a name (default: the first choice's)");
    add_number(init, "--candidates", arguments_.candidates, 1, kMostCandidates,
               "Kernels to try for each problem when a version's knobs are tuned (default 32)");
    add_text(init, "--from", "DIR", evolve_.from, "Start from this workspace's best version")
        ->excludes("--family");
    init.add_option("--name", evolve_.name, "The new family's name (default: evolved)");
    init.add_option("--held-out", evolve_.held_out, "Sources of at least ten problems that decide adoption")
        ->type_name("SOURCE");
    add_repeated(init, "--notes", "DIR", evolve_.notes,
                 "A folder of text for the agent to read; may be repeated")
        ->check(CLI::ExistingDirectory.description(""));
  }

  void add_model_options(CLI::App& run) {
    evolve::AgentOptions& agent = evolve_.agent;
    add_text(run, "--endpoint", "URL", agent.endpoint.url,
             "The API's address, such as http://127.0.0.1:8080/v1")
        ->required();
    run.add_option("--model", agent.endpoint.model, "The model's name there")->required();
    run.add_option("--api", agent.endpoint.api, "openai (default) or anthropic");
    add_text(run, "--key-variable", "NAME", evolve_.key_variable,
             "The environment variable with the key (default TILEHOUND_API_KEY)");
    run.add_flag("--single-reply", agent.single_reply,
                 "For a model without tool calls: each reply is one try");
    add_number(run, "--tries", agent.tries, 1, kLargestCount, "Stop after this many tries (default 20)");
    add_number(run, "--max-tokens", agent.tokens, 1, kLargestCount,
               "Stop after this many tokens, read and written (default 5000000)");
    add_number(run, "--context", agent.context_tokens, 1, kLargestCount,
               "Tokens that a conversation may have (default 64000)");
    add_number(run, "--reply-tokens", agent.reply_tokens, 1, kLargestCount,
               "Tokens that a reply may have (default 8000, or a quarter of --context)");
  }

  void add_evolve() {
    if (const std::string named = environment("TILEHOUND_WORKSPACE"); !named.empty())
      evolve_.workspace = named;
    evolve_.author = environment("TILEHOUND_AUTHOR");
    CLI::App& evolve = *app_.add_subcommand("evolve", "Let an agent rewrite a kernel, under the referee");
    evolve.require_subcommand(1);
    const auto add = std::bind_front(&Parser::add_workspace_command, this, std::ref(evolve));
    const char* try_help = "This version, or outdone try (default: the best version)";
    const char* budget_help = "Start nothing more after this long, such as 90s or 2h";
    add_evolve_init(evolve);

    add("notes", "Name the folders of text that the agent may read, in place of any others",
        with_lineage<evolve_notes_command>)
        .add_option("DIR", evolve_.notes, "A folder; with none, the agent reads no folder of yours")
        ->check(CLI::ExistingDirectory.description(""));

    CLI::App& tool = add("tool", "Call one of the agent's tools, or list them", evolve_tool_command);
    tool.add_option("WORD", evolve_.words,
                    "The tool, then NAME=VALUE; NAME@FILE reads the value, and NAME@- standard input");
    add_author_options(tool);

    CLI::App& score =
        add("score", "Check and time the working copy, or a batch", with_lineage<evolve_score_command>);
    score.add_option("-m,--note", evolve_.note, "What was changed");
    add_text(score, "--batch", "FILE", evolve_.batch, "Score this file instead; needs no workspace");
    add_text(score, "-o,--out", "FILE", evolve_.out, "Where the scored batch goes (default: the same file)")
        ->needs("--batch");
    add_text(score, "--budget", "TIME", budget_, budget_help);
    add_author_options(score);

    CLI::App& batch =
        add("batch", "Write the tries that wait for a GPU to a file", with_lineage<evolve_batch_command>);
    batch.add_option("FILE", evolve_.out, "The batch to write")->required();
    batch.add_flag("--held-out", evolve_.exam, "Then also score the best version on the held-out problems");
    batch.add_option("--try", evolve_.chosen_try, try_help)->needs("--held-out");

    add("import", "Bring a scored batch into the lineage", with_lineage<evolve_import_command>)
        .add_option("FILE", evolve_.batch, "What `evolve score --batch` wrote")
        ->required();
    add_text(add("log", "Show the lineage", evolve_log_command), "--plot", "FILE.svg", evolve_.out,
             "Also draw it");

    CLI::App& adopt =
        add("adopt", "Make a version a family that tune searches, if it wins on the held-out problems",
            with_lineage<evolve_adopt_command>);
    adopt.add_option("--try", evolve_.chosen_try, try_help);
    add_machine_options(adopt);

    CLI::App& run = add("run", "Let a language model make tries until a budget is spent", evolve_run_command);
    add_model_options(run);
    add_text(run, "--budget", "TIME", budget_, budget_help);
    add_author_options(run);

    add("export", "Print the scored tries as training examples, in JSON Lines", evolve_export_command);
    add_author_options(add_workspace_command(
        app_, "mcp", "Offer a workspace's tools to a coding agent, over standard input and output",
        mcp_command));
  }

  void convert_options() {
    if (json_ && csv_) fail(Cause::kBadInput, "--json and --csv exclude each other");
    if (json_) arguments_.format = Format::kJson;
    if (csv_) arguments_.format = Format::kCsv;

    sources::Options& source = arguments_.source_options;
    source.attention |= !source.contexts.empty() && !source.decode;

    arguments_.database_given = !arguments_.database.empty();
    if (!arguments_.database_given) arguments_.database = db::default_path();
    // The ending keeps a slip from replacing a source or the database.
    if (const std::string report = arguments_.report;
        !report.empty() && !report.ends_with(".html") && !report.ends_with(".htm"))
      fail(Cause::kBadInput, "--report is \"{}\"; expected a file name that ends in .html", report);
    // The two cores that are left feed the GPU, and run the search.
    if (arguments_.jobs == 0) arguments_.jobs = std::clamp(usable_cores() - 2, 1, kMostJobs);

    if (search_.method == search::Method::kExhaustive &&
        app_.get_subcommand("tune")->count("--candidates") == 0) {
      arguments_.candidates = kMostCandidates;
    }

    if (budget_) convert_budget(*budget_);
  }

  void convert_budget(std::string_view text) {
    if (constexpr std::string_view kUnit = "candidates";
        app_.got_subcommand("tune") && text.ends_with(kUnit)) {
      text.remove_suffix(kUnit.size() + (text.ends_with(" candidates") ? 1 : 0));
      search_.total_candidates = parse_number<int64_t>("--budget", text);
      if (search_.total_candidates < 1)
        fail(Cause::kBadInput, "--budget is {} candidates; expected at least 1", text);
      return;
    }
    arguments_.budget = parse_duration("--budget", text);
    if (*arguments_.budget == Seconds{0} || *arguments_.budget > kLongestBudget) {
      fail(Cause::kBadInput, "--budget is {}; expected more than 0 and at most 1000h", text);
    }
  }

  void convert_objective() {
    if (const std::optional<search::Reward>& reward = search_.reward) {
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
  SearchArguments& search_ = arguments_.search;
  EvolveArguments& evolve_ = arguments_.evolve;
  std::optional<std::string> mode_, gap_, budget_;  // As typed.
  bool json_ = false;
  bool csv_ = false;
};

}  // namespace

Arguments parse_arguments(int argc, const char* const* argv) { return Parser().parse(argc, argv); }

}  // namespace tilehound::cli
