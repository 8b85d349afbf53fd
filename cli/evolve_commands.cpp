// `evolve` and `mcp`.
#include <algorithm>
#include <cstdio>
#include <iostream>
#include <set>

#include "base/error.hpp"
#include "base/files.hpp"
#include "base/subprocess.hpp"
#include "commands.hpp"
#include "console.hpp"
#include "evolve/adopt.hpp"
#include "evolve/digest.hpp"
#include "evolve/held_out.hpp"
#include "evolve/mcp.hpp"
#include "evolve/notes.hpp"
#include "evolve/prompts.hpp"
#include "evolve/scoring.hpp"
#include "inputs.hpp"
#include "jit/pool.hpp"

namespace tilehound::cli {
namespace {

using evolve::Batch;
using evolve::Try;
using evolve::Workspace;

constexpr std::chrono::seconds kCandidateCompileLimit{60};

// This machine's compilers and GPU. Its host counts as interrupted once --budget is spent.
class LocalTools {
 public:
  explicit LocalTools(const Arguments& arguments)
      : pool_(arguments.jobs, {.time = kCandidateCompileLimit}),
        toolbox_{.workspace = arguments.evolve.workspace, .author = arguments.evolve.author} {
    const search::Seconds start = search::steady_time();
    toolbox_.machine.gpu = arguments.device;
    toolbox_.machine.host = {
        .compile = [this](const jit::Program& program) { return sandboxed_pool().submit(program); },
        .interrupted =
            [start, budget = arguments.budget] {
              return interrupted() || (budget && search::steady_time() - start >= *budget);
            },
        .progress = [](const search::Progress& progress) { show_progress("tuning knobs", progress); }};
    toolbox_.machine.compile_for_log = [this](const jit::Program& program) {
      return sandboxed_pool().submit_for_log(program);
    };
    toolbox_.warn = [this](std::string_view warning) {
      if (warnings_.emplace(warning).second) note(warning);
    };
    if (!why_no_gpu().empty()) return;
    toolbox_.machine.referee = [this]() -> referee::Referee& {
      if (!referee_) referee_ = referee::start_referee({.gpu = machine().gpu, .warn = note});
      return *referee_;
    };
  }
  LocalTools(const LocalTools&) = delete;
  LocalTools& operator=(const LocalTools&) = delete;

  const evolve::Toolbox& toolbox() const { return toolbox_; }
  const evolve::Machine& machine() const { return toolbox_.machine; }

 private:
  jit::CompilePool& sandboxed_pool() {
    static const bool has_sandbox = std::async(std::launch::async, enter_sandbox).get();
    if (!has_sandbox)
      fail(Cause::kUnavailable,
           "this kernel has no seccomp filters, without which an agent's source could read your files");
    return pool_;
  }

  jit::CompilePool pool_;
  std::set<std::string> warnings_;  // Each is shown once.
  std::unique_ptr<referee::Referee> referee_;
  evolve::Toolbox toolbox_;
};

// For a command that prints no rows.
void require_own_format(const Arguments& arguments, std::string_view command) {
  if (arguments.format != Format::kTable)
    fail(Cause::kBadInput, "{} takes neither --json nor --csv", command);
}

// Tabs stay, since source may have them. Under --json and --csv, standard output is kept for the lineage.
void say(const Arguments& arguments, std::string_view text) {
  FILE* const stream = arguments.format == Format::kTable ? stdout : stderr;
  const auto cleaned = [](std::string_view piece) { return printable(std::string(piece)); };
  std::fputs(join(split(text, '\t'), "\t", cleaned).c_str(), stream);
  if (!text.ends_with('\n')) std::fputs("\n", stream);
  std::fflush(stream);
}

std::vector<ProblemPtr> problems_in(const std::vector<std::string>& sources, Arguments arguments) {
  arguments.sources = sources;
  const sources::Workload workload = read_workload(arguments);
  if (!workload.errors.empty()) fail(Cause::kBadInput, "no workspace was made");
  return mapped(workload.entries, &sources::Entry::problem);
}

// Sets the task's origin. Without --from and --family, it is the family of the first problem's first choice.
FamilyFiles first_version(const Arguments& arguments, const Target& target, evolve::Task& task) {
  if (!arguments.evolve.from.empty()) {
    const Workspace other(arguments.evolve.from, note);
    task.origin = formatted("version {} of {}", *other.best().version, other.task().name);
    return other.best().files;
  }
  if (arguments.families.size() > 1) fail(Cause::kBadInput, "a workspace starts from one --family");
  const Family& family = arguments.families.empty()
                             ? *parse_problem(task.problems[0])->rank(target, 1).at(0).config.family
                             : *load_families(arguments).named.at(0);
  task.origin = family.name;
  if (is_builtin(family)) return copy_of(family);
  const std::filesystem::path folder = arguments.families[0];
  return read_family_files(
      std::filesystem::exists(folder / kManifestName) ? folder : evolve::adopted_folder() / family.name);
}

void choose_notes(const Arguments& arguments, evolve::Task& task) {
  evolve::name_notes(task, arguments.evolve.notes);
  for (const std::string& warning : evolve::read_notes(task).left_out) note(warning);
}

std::string exam_text(int id, const evolve::Score& score) {
  return formatted(
      "On the held-out problems, on {}, try {} is {}\n{}", score.gpu, id,
      score.refusal.empty() ? evolve::gain_text(score) + " over the first version, both tuned:" : "refused:",
      evolve::score_details(score));
}

void show_exam(const Arguments& arguments, const Batch& batch) {
  if (batch.exam && batch.exam->score && batch.exam->examinee)
    say(arguments, exam_text(*batch.exam->examinee, *batch.exam->score));
}

std::string waiting_text(const Batch& batch) {
  const auto profiles = std::ranges::count_if(
      batch.tries, [](const Try& each) { return each.profiled_problem && each.profile.empty(); });
  const auto tries = std::ranges::count_if(batch.tries, [](const Try& each) { return !each.score; });
  return formatted("{} to score, {}{}", tries == 1 ? "1 try" : formatted("{} tries", tries),
                   counted(profiles, "profile"),
                   batch.exam && !batch.exam->score ? ", and the held-out problems" : "");
}

void show_scores(const Arguments& arguments, const Workspace& workspace, const std::vector<int>& news,
                 const Batch& batch) {
  for (const int id : news) say(arguments, evolve::try_details(workspace.find_try(id), workspace.task()));
  show_exam(arguments, batch);
  say(arguments, formatted("The best version is try {}. Still waiting: {}.", workspace.best().id,
                           waiting_text(workspace.batch())));
}

// Nothing if the file is absent or empty. Throws if it is not a batch.
std::optional<Batch> batch_to_replace(const std::filesystem::path& path) {
  std::error_code error;
  if (std::filesystem::file_size(path, error) == 0 || error) return std::nullopt;
  try {
    return evolve::read_record<Batch>(path);
  } catch (const Error&) {
    fail(Cause::kBadInput, "{} is there already, and is not a batch; name another file", path.string());
  }
}

bool has_scores_to_import(const Batch& batch, const Workspace& workspace) {
  const Batch waiting = workspace.batch();
  // Against an earlier version, a gain is not imported: it has to be scored again.
  return batch.best == waiting.best && std::ranges::any_of(batch.tries, [&](const Try& sent) {
           return sent.score && std::ranges::any_of(waiting.tries, [&](const Try& own) {
                    return !own.score && own.id == sent.id && own.files == sent.files;
                  });
         });
}

Exit score_batch_file(const Arguments& arguments) {
  require_own_format(arguments, "evolve score --batch");
  const std::string out = arguments.evolve.out.empty() ? arguments.evolve.batch : arguments.evolve.out;
  Batch batch = evolve::read_record<Batch>(arguments.evolve.batch);
  batch_to_replace(out);
  const LocalTools tools(arguments);
  require_gpu("scoring");
  catch_interrupts();

  std::set<int> shown;
  for (const Try& tried : batch.tries) {
    if (tried.score) shown.insert(tried.id);
  }
  const auto save = [&] {
    evolve::write_record(out, batch);
    clear_progress();
    for (const Try& tried : batch.tries) {
      if (tried.score && shown.insert(tried.id).second)
        say(arguments, evolve::try_headline(tried, batch.task));
    }
  };
  save();
  evolve::score_batch(batch, tools.machine(), save);
  show_exam(arguments, batch);
  note(formatted("the scores are in {}, for `evolve import`. Left: {}", out, waiting_text(batch)));
  return interrupted() ? Exit::kFailed : Exit::kDone;
}

Exit show_answer(const Arguments& arguments, const evolve::Answer& answer) {
  clear_progress();
  if (answer.failed) {
    note(answer.text);
  } else {
    say(arguments, answer.text);
  }
  if (answer.bad_input) return Exit::kBadInput;
  return answer.failed ? Exit::kFailed : Exit::kDone;
}

std::string tool_list() {
  std::string text;
  for (const evolve::Tool& tool : evolve::all_tools()) {
    text += wrapped(formatted("{}: ", tool.name), tool.description, kTerminalColumns);
    for (const auto& [name, type, need, meaning] : tool.parameters) {
      const bool optional = need == evolve::Tool::Parameter::kOptional;
      text += wrapped(formatted("    {:<10} ", optional ? formatted("[{}]", name) : name), meaning,
                      kTerminalColumns);
    }
  }
  return text;
}

const Try& chosen_version(const Workspace& workspace, const Arguments& arguments) {
  const Try& tried = workspace.find_try(arguments.evolve.chosen_try.value_or(workspace.best().id));
  if (!tried.version && !(tried.score && is_gain(*tried.score, workspace.task())))
    fail(Cause::kBadInput, "try {} is not a version, nor was it outdone; `evolve log` shows which are",
         tried.id);
  if (tried.id == 0)
    fail(Cause::kBadInput, "try 0 is the first version; only one that has beaten it can be adopted");
  return tried;
}

}  // namespace

Exit evolve_init_command(const Arguments& arguments) {
  const EvolveArguments& options = arguments.evolve;
  const Target target{device_to_predict_for(arguments), arguments.objective_or_default()};
  evolve::Task task{.name = options.name.empty() ? "evolved" : options.name,
                    .objective = to_string(target.objective),
                    .gpu = target.device.name,
                    .candidates = arguments.candidates};
  evolve::divide_problems(problems_in(arguments.sources, arguments), problems_in(options.held_out, arguments),
                          task);

  const FamilyFiles files = evolve::renamed(first_version(arguments, target, task), task.name);
  const Family family = make_family(files);
  for (const auto& list : {task.problems, task.held_out}) {
    for (const std::string& text : list) {
      const ProblemPtr problem = parse_problem(text);
      try {
        rank_among({.named = {&family}, .only = true}, *problem, target, 1);
      } catch (const Error& error) {
        fail(Cause::kBadInput, "{}: {}. It starts from {}, and one family must run every problem",
             problem->label(), error.what(), task.origin);
      }
    }
  }
  choose_notes(arguments, task);
  Workspace::create(options.workspace, task, files);
  if (const std::string why = Workspace(options.workspace).mirror_to_git(); !why.empty()) {
    note(formatted("the lineage is kept, but not in git: {}", why));
  }
  say(arguments, formatted("{} starts from {}, with {} scored and {} held out.", options.workspace.string(),
                           task.origin, counted(task.problems.size(), "problem"), task.held_out.size()));
  return Exit::kDone;
}

Exit evolve_notes_command(const Arguments& arguments) {
  Workspace workspace(arguments.evolve.workspace, note);
  evolve::Task task = workspace.task();
  choose_notes(arguments, task);
  workspace.set_notes(task.notes);
  say(arguments, formatted("The agent may read {} of yours.", counted(task.notes.size(), "folder")));
  return Exit::kDone;
}

Exit evolve_tool_command(const Arguments& arguments) {
  require_own_format(arguments, "evolve tool");
  const std::vector<std::string>& words = arguments.evolve.words;
  if (words.empty()) return show_answer(arguments, {tool_list()});
  evolve::Json values = evolve::Json::object();
  for (size_t i = 1; i < words.size(); ++i) {
    const size_t mark = words[i].find_first_of("=@");
    if (mark == std::string::npos)
      fail(Cause::kBadInput, "found \"{}\"; expected NAME=VALUE or NAME@FILE", words[i]);
    const std::string value = words[i].substr(mark + 1);
    values[words[i].substr(0, mark)] =
        words[i][mark] == '=' ? value : read_file(value == "-" ? "/dev/stdin" : value);
  }
  return show_answer(arguments, LocalTools(arguments).toolbox().call(words[0], values));
}

Exit evolve_score_command(const Arguments& arguments) {
  if (!arguments.evolve.batch.empty()) return score_batch_file(arguments);
  const LocalTools tools(arguments);
  {
    Workspace workspace(arguments.evolve.workspace, tools.toolbox().warn);
    if (tools.machine().referee &&
        workspace.working_copy() == workspace.tries()[workspace.checked_out()].files) {
      Batch batch = workspace.batch();
      evolve::score_batch(batch, tools.machine(), [] {});
      clear_progress();
      show_scores(arguments, workspace, workspace.take_scores(batch), batch);
      return Exit::kDone;
    }
  }
  return show_answer(arguments, tools.toolbox().call("score", {{"note", arguments.evolve.note}}));
}

Exit evolve_batch_command(const Arguments& arguments) {
  const Workspace workspace(arguments.evolve.workspace, note);
  std::optional<evolve::Exam> exam;
  if (arguments.evolve.exam) exam.emplace();
  if (arguments.evolve.chosen_try) exam->examinee = chosen_version(workspace, arguments).id;
  const Batch batch = workspace.batch(exam);
  if (const std::optional<Batch> old = batch_to_replace(arguments.evolve.out)) {
    const auto is_scored = [](const Try& each) { return each.score.has_value(); };
    if (!workspace.owns(*old) && std::ranges::any_of(old->tries, is_scored))
      fail(Cause::kBadInput, "{} has another workspace's scores; name another file", arguments.evolve.out);
    if (has_scores_to_import(*old, workspace)) {
      fail(Cause::kBadInput,
           "{} has scores that the workspace lacks; `evolve import` it, or name another file",
           arguments.evolve.out);
    }
  }
  evolve::write_record(arguments.evolve.out, batch);
  say(arguments, formatted("{} has {}.", arguments.evolve.out, waiting_text(batch)));
  return Exit::kDone;
}

Exit evolve_import_command(const Arguments& arguments) {
  const Batch batch = evolve::read_record<Batch>(arguments.evolve.batch);
  Workspace workspace(arguments.evolve.workspace, note);
  show_scores(arguments, workspace, workspace.take_scores(batch), batch);
  return Exit::kDone;
}

Exit evolve_adopt_command(const Arguments& arguments) {
  Workspace workspace(arguments.evolve.workspace, note);
  const Try& version = chosen_version(workspace, arguments);
  if (const LocalTools tools(arguments); workspace.exams_of(version).empty() && tools.machine().referee) {
    Batch batch = workspace.batch(evolve::Exam{.examinee = version.id});
    evolve::score_batch(batch, tools.machine(), [] {});
    workspace.take_scores(batch);
    clear_progress();
  }
  for (const evolve::Score& exam : workspace.exams_of(version)) say(arguments, exam_text(version.id, exam));
  say(arguments, formatted("Adopted as {}. `tilehound tune` now searches it, and what it wins is served.",
                           evolve::adopt(workspace, version).string()));
  return Exit::kDone;
}

Exit evolve_run_command(const Arguments& arguments) {
  const EvolveArguments& given = arguments.evolve;
  evolve::AgentOptions options = given.agent;
  options.time = arguments.budget;
  options.endpoint.key =
      environment(given.key_variable.empty() ? "TILEHOUND_API_KEY" : given.key_variable.c_str());
  // The value is not quoted: it may be the key itself.
  if (!given.key_variable.empty() && options.endpoint.key.empty()) {
    fail(Cause::kBadInput, "--key-variable must name an environment variable that is set");
  }
  if (options.reply_tokens == 0)
    options.reply_tokens = std::min(evolve::AgentOptions{}.reply_tokens, options.context_tokens / 4);

  // The agent keeps the time itself, across runs.
  Arguments untimed = arguments;
  untimed.budget.reset();
  if (given.author.empty()) untimed.evolve.author = options.endpoint.model;
  const LocalTools tools(untimed);
  if (!tools.machine().referee)
    note("there is no GPU here, so tries are compiled and left for `evolve batch`");
  catch_interrupts();
  const evolve::RunState state = evolve::run_agent(tools.toolbox(), options, note);

  evolve_log_command(arguments);
  note(formatted("{}, after {} tokens and {}",
                 state.spent_budget.empty() ? "interrupted; the same command resumes"
                                            : "the budget of " + state.spent_budget + " is spent",
                 state.tokens, duration_text(search::Seconds{state.seconds})));
  return state.spent_budget.empty() ? Exit::kFailed : Exit::kDone;
}

Exit evolve_export_command(const Arguments& arguments) {
  require_own_format(arguments, "evolve export, which prints JSON Lines,");
  std::fputs(evolve::training_examples(evolve::Workspace(arguments.evolve.workspace, note)).c_str(), stdout);
  return Exit::kDone;
}

Exit mcp_command(const Arguments& arguments) {
  require_own_format(arguments, "mcp");
  note(formatted("serving the tools of {}", evolve::Workspace(arguments.evolve.workspace).task().name));
  evolve::serve_mcp(LocalTools(arguments).toolbox(), TILEHOUND_VERSION, std::cin, std::cout);
  return Exit::kDone;
}

}  // namespace tilehound::cli
