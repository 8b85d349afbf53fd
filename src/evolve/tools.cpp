#include "evolve/tools.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "evolve/containment.hpp"
#include "evolve/digest.hpp"
#include "evolve/edits.hpp"
#include "evolve/inspection.hpp"
#include "evolve/notes.hpp"
#include "evolve/scoring.hpp"
#include "ops/family_set.hpp"
#include "ops/fields.hpp"

namespace tilehound::evolve {

struct Tool::Call {
  const Toolbox& toolbox;
  Workspace& workspace;
  const Json& arguments;  // Checked against the tool's parameters.

  bool has(const char* name) const { return arguments.contains(name); }
  std::string text(const char* name) const { return arguments.value(name, ""); }
  int64_t number(const char* name, int64_t otherwise) const { return arguments.value(name, otherwise); }
};

namespace {

using Call = Tool::Call;

constexpr size_t kLongestAnswer = 48 << 10;
constexpr size_t kLongestNote = 2000;
constexpr int64_t kLinesAtOnce = 400;
constexpr size_t kMostMatches = 80;
constexpr size_t kLongestMatch = 240;
constexpr size_t kTriesListed = 60;
// Before a try is left to wait for a GPU, one of its first configs must compile.
constexpr size_t kConfigsPrechecked = 3;

Target target_of(const Call& call) {
  const Task& task = call.workspace.task();
  const gpu::Device* named = gpu::find_named_device(task.gpu);
  const Machine& machine = call.toolbox.machine;
  return {named == nullptr && machine.referee ? machine.referee().device() : gpu::named_device(task.gpu),
          parse_objective(task.objective)};
}

// The agent counts from 1.
int problem_index(const Call& call) {
  const int64_t number = call.number("problem", 1);
  const auto count = std::ssize(call.workspace.task().problems);
  if (number < 1 || number > count) fail(Cause::kBadInput, "problem is {}; expected 1 to {}", number, count);
  return static_cast<int>(number - 1);
}

// The working copy on one problem, at the config that it would be timed at first.
struct Build {
  std::string title;
  jit::Program program;
};

Build build_of(const Call& call, int index) {
  const Family family = contained_family(call.workspace.working_copy());
  const ProblemPtr problem = parse_problem(call.workspace.task().problems.at(index));
  const Target target = target_of(call);
  const Config config = with_settings(configs_to_time(family, call.workspace.best(), *problem, target).at(0),
                                      call.text("settings"));
  return {formatted("{}, with {}", problem->label(), settings_of(config)),
          problem->program(target.device, config)};
}

jit::CubinPtr compile_now(const Call& call, const jit::Program& program) {
  const search::Host& host = call.toolbox.machine.host;
  return await_compiler(host, host.compile(program));
}

// By path. The tools look a path up here, so the agent's own text never reaches the file system.
std::map<std::string, std::string> readable_files(const Call& call, bool with_notes = true) {
  std::map<std::string, std::string> files = call.workspace.working_copy();
  files.insert(jit::embedded_files().begin(), jit::embedded_files().end());
  if (!with_notes) return files;
  Notes notes = read_notes(call.workspace.task());
  if (!notes.left_out.empty()) call.toolbox.warn(shortened(join(notes.left_out, "\n"), kLongestNote));
  files.merge(notes.files);
  return files;
}

template <class Lines>
std::string numbered_page(const Call& call, const Lines& lines) {
  const int64_t total = std::ssize(lines);
  const int64_t first = std::clamp<int64_t>(call.number("from", 1), 1, total + 1);
  const int64_t last =
      std::min(first - 1 + std::clamp<int64_t>(call.number("lines", kLinesAtOnce), 1, total + 1), total);
  std::string text;
  for (int64_t number = first; number <= last; ++number)
    text += formatted("{}\t{}\n", number, lines[number - 1]);
  return last < total || first > last ? text + formatted("[there are {} lines in all]\n", total) : text;
}

bool has_part(std::string_view line, std::string_view part) {
  return lowercase(line).find(lowercase(part)) != std::string::npos;
}

std::string change_working_copy(Call& call, const std::vector<Edit>& edits) {
  call.workspace.set_working_copy(with_edits(call.workspace.working_copy(), edits));
  return formatted("Made {} edit{}.\n", edits.size(), edits.size() == 1 ? "" : "s");
}

void measure_what_waits(Call& call) {
  Batch batch = call.workspace.batch();
  score_batch(batch, call.toolbox.machine, [] {});
  call.workspace.take_scores(batch);
}

// A fragment of source may well compile, and would then wait for a GPU in vain.
void require_entry_points(const jit::Cubin& cubin) {
  for (const std::string_view name : {"tilehound_kernel", "tilehound_launch"}) {
    if (cubin.image.find(name) == std::string::npos)
      fail(Cause::kCompile, "the source does not define {}", name);
  }
}

// Why the files cannot be a try; empty if they can.
std::string precheck(const Call& call, const FamilyFiles& files) {
  std::string refusal;
  const Target target = target_of(call);
  const ProblemPtr problem = parse_problem(call.workspace.task().problems.at(0));
  try {
    const Family family = contained_family(files);
    std::vector<Config> configs = configs_to_time(family, call.workspace.best(), *problem, target);
    configs.resize(std::min(configs.size(), kConfigsPrechecked));
    for (const Config& config : configs) {
      try {
        require_entry_points(*compile_now(call, problem->program(target.device, config)));
        return "";
      } catch (const Error& error) {
        if (error.cause() != Cause::kCompile) throw;
        if (refusal.empty()) refusal = error.what();
      }
    }
  } catch (const Error& error) {
    if (error.cause() != Cause::kBadInput) throw;
    refusal = error.what();
  }
  return "unfit: " + shortened(refusal, kLongestNote);
}

std::string task_tool(Call& call) { return task_digest(call.workspace.task(), call.workspace.best()); }

std::string list_tool(Call& call) {
  const FamilyFiles own = call.workspace.working_copy();
  std::string groups[] = {"The family:\n", "Built-in headers (an edit gives the family its own copy):\n",
                          "Notes:\n"};
  for (const auto& [path, text] : readable_files(call)) {
    groups[own.contains(path)               ? 0
           : path.starts_with(kNotesFolder) ? 2
                                            : 1] +=
        formatted("  {} ({} lines)\n", path, std::ranges::count(text, '\n'));
  }
  return groups[0] + groups[1] + groups[2];
}

std::string read_tool(Call& call) {
  const auto files = readable_files(call, call.text("path").starts_with(kNotesFolder));
  const auto file = files.find(call.text("path"));
  if (file == files.end()) {
    require_plain_path(call.text("path"));
    fail(Cause::kBadInput, "there is no file {} to read; `list` names them", call.text("path"));
  }
  std::vector<std::string_view> lines = split(file->second, '\n');
  if (lines.back().empty()) lines.pop_back();
  return numbered_page(call, lines);
}

std::string search_tool(Call& call) {
  const std::string wanted = call.text("text");
  const std::string under = call.text("under");
  if (wanted.empty()) fail(Cause::kBadInput, "text is empty");
  const FamilyFiles own = call.workspace.working_copy();
  std::vector<std::string> matches;
  std::vector<std::string> elsewhere;
  for (const auto& [path, text] : readable_files(call)) {
    if (!path.starts_with(under)) continue;
    size_t number = 0;
    for (const std::string_view line : split(text, '\n')) {
      ++number;
      if (!has_part(line, wanted)) continue;
      (own.contains(path) ? matches : elsewhere)
          .push_back(formatted("{}:{}: {}\n", path, number, line.substr(0, kLongestMatch)));
    }
  }
  matches.insert(matches.end(), elsewhere.begin(), elsewhere.end());
  const size_t count = matches.size();
  matches.resize(std::min(count, kMostMatches));
  return formatted("{}[{} of {} matches]\n", join(matches, ""), matches.size(), count);
}

std::string edit_tool(Call& call) {
  return change_working_copy(call, {{call.text("path"), call.text("old"), call.text("new")}});
}

std::string patch_tool(Call& call) {
  const std::vector<Edit> edits = parse_edits(call.text("edits"));
  if (edits.empty())
    fail(Cause::kBadInput, "there is no edit; each is\n{}", to_string({{"PATH", "OLD TEXT", "NEW TEXT"}}));
  return change_working_copy(call, edits);
}

std::string write_tool(Call& call) {
  require_family_file(call.text("path"), call.text("text"));
  FamilyFiles files = call.workspace.working_copy();
  files[call.text("path")] = call.text("text");
  call.workspace.set_working_copy(files);
  return formatted("Wrote {}.\n", call.text("path"));
}

std::string diff_tool(Call& call) {
  const Try& tried = call.workspace.find_try(call.number("try", call.workspace.checked_out()));
  const std::string text = difference(tried.files, call.workspace.working_copy());
  return text.empty() ? formatted("The working copy is the same as try {}.\n", tried.id) : text;
}

std::string checkout_tool(Call& call) {
  const Try& tried = call.workspace.find_try(call.number("try", call.workspace.best().id));
  call.workspace.check_out(tried);
  return formatted("The working copy is now try {}.\n", tried.id);
}

std::string merge_tool(Call& call) {
  const Try& tried = call.workspace.find_try(call.number("try", 0));
  const Try& base = call.workspace.find_try(call.number("since", tried.parent));
  return change_working_copy(call, edits_between(base.files, tried.files));
}

std::string compile_tool(Call& call) {
  std::string text;
  std::vector<std::string> seen;
  const bool all = call.number("problem", 1) == 0;
  const int first = all ? 0 : problem_index(call);
  for (int index = first; index < (all ? std::ssize(call.workspace.task().problems) : first + 1); ++index) {
    const Build build = build_of(call, index);
    text += build.title + "\n";
    if (std::ranges::count(seen, build.program.source) > 0) continue;
    seen.push_back(build.program.source);
    try {
      const Machine& machine = call.toolbox.machine;
      text += compile_digest(await_compiler(machine.host, machine.compile_for_log(build.program)));
    } catch (const Error& error) {
      throw Error(error.cause(), text + error.what());
    }
  }
  return text;
}

std::string sass_tool(Call& call) {
  const Build build = build_of(call, problem_index(call));
  const std::vector<std::string> lines = disassemble(*compile_now(call, build.program));
  if (!call.has("text")) return formatted("{}\n{}", build.title, numbered_page(call, lines));
  std::string text = build.title + "\n";
  for (size_t i = 0; i < lines.size(); ++i) {
    if (has_part(lines[i], call.text("text"))) text += formatted("{}\t{}\n", i + 1, lines[i]);
  }
  return text + formatted("[there are {} lines in all]\n", lines.size());
}

std::string score_tool(Call& call) {
  Workspace& workspace = call.workspace;
  Try tried{.note = call.text("note").substr(0, kLongestNote),
            .author = call.toolbox.author,
            .files = workspace.working_copy()};
  const auto same = std::ranges::find(workspace.tries(), tried.files, &Try::files);
  const bool is_new = same == workspace.tries().end();
  if (!is_new && (same->score || !call.toolbox.machine.referee)) {
    fail(Cause::kBadInput, "the working copy is not new; it is {}", try_headline(*same, workspace.task()));
  }
  if (const std::string refusal = is_new ? precheck(call, tried.files) : ""; !refusal.empty()) {
    tried.score = Score{.rival = workspace.best().id, .refusal = refusal};
  }
  const int id = is_new ? workspace.add_try(std::move(tried)) : same->id;
  if (!workspace.find_try(id).score && call.toolbox.machine.referee) measure_what_waits(call);

  const Try& recorded = workspace.find_try(id);
  const std::string text = try_details(recorded, workspace.task());
  if (recorded.version) return text;
  return formatted("{}{}The working copy stays as it is; `checkout` returns to the best version.\n", text,
                   recorded.score ? "" : "It compiles, and waits for a batch on a GPU. ");
}

std::string profile_tool(Call& call) {
  const Try& tried = call.workspace.find_try(call.number("try", call.workspace.checked_out()));
  call.workspace.request_profile(tried.id, problem_index(call));
  if (!call.toolbox.machine.referee) {
    return formatted("There is no GPU here. The next batch profiles try {}, and `lineage` then shows that.\n",
                     tried.id);
  }
  measure_what_waits(call);
  return tried.profile;
}

std::string lineage_tool(Call& call) {
  if (!call.has("try")) return lineage_digest(call.workspace, kTriesListed);
  const Try& tried = call.workspace.find_try(call.number("try", 0));
  const bool is_orphan = call.workspace.tries()[tried.parent].missing;
  return formatted("{}{}{}{}", try_details(tried, call.workspace.task()),
                   tried.note.find('\n') != std::string::npos ? tried.note + "\n" : "",
                   is_orphan ? "Its parent is missing, so these are its changes since try 0.\n" : "",
                   difference(call.workspace.files_or_first(tried.parent), tried.files));
}

Json checked_arguments(const Tool& tool, const Json& arguments) {
  if (!arguments.is_object() && !arguments.is_null())
    fail(Cause::kBadInput, "the arguments must be a JSON object");
  Json checked = Json::object();
  for (const auto& [name, value] : arguments.items()) {
    const auto parameter = std::ranges::find(tool.parameters, name, &Tool::Parameter::name);
    if (parameter == tool.parameters.end())
      fail(Cause::kBadInput, "{} has no parameter \"{}\"", tool.name, name);
    if (value.is_null()) continue;
    if (parameter->type == Tool::Parameter::kInteger) {
      checked[name] =
          parse_number<int64_t>(name, value.is_string() ? value.get<std::string>() : json_text(value));
    } else if (value.is_string()) {
      checked[name] = value;
    } else {
      fail(Cause::kBadInput, "{} must be a string", name);
    }
  }
  for (const Tool::Parameter& parameter : tool.parameters) {
    if (parameter.need == Tool::Parameter::kRequired && !checked.contains(std::string(parameter.name))) {
      fail(Cause::kBadInput, "{} needs {}: {}", tool.name, parameter.name, parameter.meaning);
    }
  }
  return checked;
}

}  // namespace

const std::vector<Tool>& all_tools() {
  using enum Tool::Parameter::Type;
  using enum Tool::Parameter::Need;
  constexpr Tool::Parameter kPath{"path", kText, kRequired, "A file, as `list` names it."};
  constexpr Tool::Parameter kFrom{"from", kInteger, kOptional, "The first line to show."};
  constexpr Tool::Parameter kLines{"lines", kInteger, kOptional, "How many lines to show; 400 by default."};
  constexpr Tool::Parameter kProblem{"problem", kInteger, kOptional, "Its number in the task; 1 by default."};
  constexpr Tool::Parameter kSettings{"settings", kText, kOptional,
                                      "Knobs to change, such as stages=5,store=1."};
  static const std::vector<Tool> tools{
      {"task", "The problems, their times so far, and the rules. Start here.", {}, task_tool},
      {"list", "The family's files, the built-in headers, and the notes on the hardware.", {}, list_tool},
      {"read", "A file, with line numbers.", {kPath, kFrom, kLines}, read_tool},
      {"search",
       "Lines that contain a text, in any letter case, in all files and notes.",
       {{"text", kText, kRequired, "Plain text, not a pattern."},
        {"under", kText, kOptional, "Only paths that begin so, such as notes/."}},
       search_tool},
      {"edit",
       "Replaces text in a file of the working copy.",
       {kPath,
        {"old", kText, kRequired, "Text that occurs exactly once."},
        {"new", kText, kRequired, "What replaces it."}},
       edit_tool},
      {"patch",
       "Makes several edits, all or none.",
       {{"edits", kText, kRequired,
         "For each, these lines: the path, <<<<<<< SEARCH, the old text, =======, the new text, >>>>>>> "
         "REPLACE."}},
       patch_tool},
      {"write",
       "Makes or replaces a whole .cuh or .h file, or family.json.",
       {kPath, {"text", kText, kRequired, "The content."}},
       write_tool},
      {"diff",
       "How the working copy differs from a try.",
       {{"try", kInteger, kOptional, "By default, the one that it was edited from."}},
       diff_tool},
      {"checkout",
       "Discards the working copy for a try's files.",
       {{"try", kInteger, kOptional, "By default, the best version."}},
       checkout_tool},
      {"merge",
       "Makes a try's edits in the working copy, to combine two gains.",
       {{"try", kInteger, kRequired, "The try whose edits to take."},
        {"since", kInteger, kOptional, "Take all its changes since this try; by default, its parent."}},
       merge_tool},
      {"compile",
       "Compiles the working copy, and gives errors, warnings, registers and spills. It is not a try.",
       {{"problem", kInteger, kOptional, "Its number in the task; 1 by default, and 0 for all."}, kSettings},
       compile_tool},
      {"sass",
       "The working copy's machine code.",
       {kProblem, kSettings, kFrom, kLines, {"text", kText, kOptional, "Only the lines that contain this."}},
       sass_tool},
      {"score",
       "Records the working copy as a try, and has it checked and timed: at once, or with no GPU in the next "
       "batch.",
       {{"note", kText, kRequired, "What was changed, and why that should be faster."}},
       score_tool},
      {"profile",
       "A digest from Nsight Compute of a scored try: how busy each unit is, and why warps stall.",
       {{"try", kInteger, kOptional, "By default, the one that the working copy was edited from."}, kProblem},
       profile_tool},
      {"lineage",
       "Every try so far with its result, or one try with its times, profile and changes.",
       {{"try", kInteger, kOptional, "The try to show in full."}},
       lineage_tool}};
  return tools;
}

Json tool_listing(const char* schema_key) {
  Json listing;
  for (const Tool& tool : all_tools()) {
    Json schema{{"type", "object"}, {"properties", Json::object()}, {"required", Json::array()}};
    for (const auto& [name, type, need, meaning] : tool.parameters) {
      schema["properties"][std::string(name)] = {
          {"type", type == Tool::Parameter::kText ? "string" : "integer"}, {"description", meaning}};
      if (need == Tool::Parameter::kRequired) schema["required"].push_back(name);
    }
    listing.push_back({{"name", tool.name}, {"description", tool.description}, {schema_key, schema}});
  }
  return listing;
}

Answer Toolbox::call(std::string_view name, const Json& arguments) const {
  Workspace opened(workspace, warn);
  try {
    const auto tool = std::ranges::find(all_tools(), name, &Tool::name);
    if (tool == all_tools().end())
      fail(Cause::kBadInput, "there is no tool \"{}\"; there are {}", name,
           join(all_tools(), ", ", &Tool::name));
    const Json checked = checked_arguments(*tool, arguments);
    Call call{*this, opened, checked};
    return {shortened(tool->run(call), kLongestAnswer)};
  } catch (const Interrupted& interrupted) {
    return {interrupted.what(), true};
  } catch (const Error& error) {
    if (error.cause() == Cause::kStorage || error.cause() == Cause::kInternal) throw;
    return {shortened(error.what(), kLongestAnswer), true, error.cause() == Cause::kBadInput};
  }
}

}  // namespace tilehound::evolve
