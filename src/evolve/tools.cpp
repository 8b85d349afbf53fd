#include "evolve/tools.hpp"

#include <algorithm>
#include <set>

#include "base/error.hpp"
#include "evolve/containment.hpp"
#include "evolve/digest.hpp"
#include "evolve/edits.hpp"
#include "evolve/inspection.hpp"
#include "evolve/notes.hpp"
#include "evolve/sass.hpp"
#include "evolve/scoring.hpp"
#include "ops/family_set.hpp"
#include "ops/fields.hpp"
#include "ops/guide.hpp"
#include "ops/operation.hpp"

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

// The working copy on one problem.
struct Build {
  ProblemPtr problem;
  std::string title;
  jit::Program program;
};

// At the configs that it would be timed at, in their order.
std::vector<Build> builds_of(const Call& call, int index) {
  const Family family = contained_family(call.workspace.working_copy());
  const ProblemPtr problem = parse_problem(call.workspace.task().problems.at(index));
  const Target target = target_of(call);
  return mapped(configs_to_time(family, call.workspace.best(), *problem, target), [&](const Config& timed) {
    const Config config = with_settings(timed, call.text("settings"));
    return Build{problem, formatted("{}, with {}", problem->label(), settings_of(config)),
                 problem->program(target.device, config)};
  });
}

jit::CubinPtr compile_now(const Call& call, const jit::Program& program) {
  const search::Host& host = call.toolbox.machine.host;
  return await_compiler(host, host.compile(program));
}

// Of the built-in family that these files inherit from, as "gemm/hopper/". Empty if there is none.
std::string base_folder(const FamilyFiles& files) try {
  const Family* base = contained_family(files).base;
  return base == nullptr ? "" : base->source_path.substr(0, base->source_path.rfind('/') + 1);
} catch (const Error&) {
  return "";  // Broken files have to be readable too.
}

// By path. The tools look a path up here, so the agent's own text never reaches the file system.
std::map<std::string, std::string> readable_files(const Call& call, bool with_notes = true) {
  std::map<std::string, std::string> files = call.workspace.working_copy();
  // A built-in file that the family has under its plain name would be found twice, and edited in vain.
  const FamilyFiles own = files;
  const std::string original = base_folder(own);
  for (const auto& [path, text] : jit::embedded_files()) {
    if (original.empty() || !path.starts_with(original) || !own.contains(path.substr(original.size())))
      files.emplace(path, text);
  }
  if (!with_notes) return files;
  Notes notes = read_notes(call.workspace.task());
  if (!notes.left_out.empty()) call.toolbox.warn(shortened(join(notes.left_out, "\n"), kLongestNote));
  files.merge(notes.files);
  return files;
}

// Counted from 1, and with the last.
std::pair<int64_t, int64_t> page_of(const Call& call, int64_t total) {
  const int64_t first = std::clamp<int64_t>(call.number("from", 1), 1, total + 1);
  return {first,
          std::min(first - 1 + std::clamp<int64_t>(call.number("lines", kLinesAtOnce), 1, total + 1), total)};
}

template <class Lines>
std::string numbered_page(const Call& call, const Lines& lines) {
  const int64_t total = std::ssize(lines);
  const auto [first, last] = page_of(call, total);
  std::string text;
  for (int64_t number = first; number <= last; ++number)
    text += formatted("{}\t{}\n", number, lines[number - 1]);
  return last < total || first > last ? text + formatted("[there are {} lines in all]\n", total) : text;
}

bool has_part(std::string_view line, std::string_view part) {
  return lowercase(line).find(lowercase(part)) != std::string::npos;
}

// A warning for each file whose changes would not reach the kernel.
std::string unused_files(const FamilyFiles& files) try {
  const Family family = contained_family(files);
  std::string text;
  for (const auto& [path, source] : files) {
    if (path != kManifestName && !family.headers->files.contains(path))
      text += formatted("The kernel does not include {}.\n", path);
  }
  return text;
} catch (const Error& error) {
  return formatted("As it is now, it will be refused: {}\n", error.what());
}

std::string change_working_copy(Call& call, const std::vector<Edit>& edits) {
  const FamilyFiles files = with_edits(call.workspace.working_copy(), edits);
  call.workspace.set_working_copy(files);
  return formatted("Made {} edit{}.\n{}", edits.size(), edits.size() == 1 ? "" : "s", unused_files(files));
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

// Of the built-in files, it names those that are shared, and only counts the rest.
std::string list_tool(Call& call) {
  const FamilyFiles own = call.workspace.working_copy();
  const std::string under = call.text("under");
  const std::string operation =
      formatted("{}/", parse_problem(call.workspace.task().problems.at(0))->operation().name);
  std::string groups[] = {"The family:\n", "Built-in headers (an edit gives the family its own copy):\n",
                          "Notes:\n"};
  std::map<std::string, int> others;
  for (const auto& [path, text] : readable_files(call)) {
    if (!path.starts_with(under)) continue;
    const std::string folder = path.substr(0, path.rfind('/') + 1);
    const int group = own.contains(path) ? 0 : path.starts_with(kNotesFolder) ? 2 : 1;
    if (group == 1 && under.empty() && !is_one_of(folder, {"ptx/", "common/", operation})) {
      ++others[folder];
    } else {
      groups[group] += formatted("  {} ({} lines)\n", path, std::ranges::count(text, '\n'));
    }
  }
  const auto counted = [](const auto& folder) { return formatted("{} ({})", folder.first, folder.second); };
  return groups[0] + groups[1] + groups[2] +
         (others.empty() ? "" : formatted("More files are under {}.\n", join(others, ", ", counted)));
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
  return formatted("Wrote {}.\n{}", call.text("path"), unused_files(files));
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
  FamilyFiles files = call.workspace.working_copy();
  const std::vector<std::string> conflicts = merge_into(files, base.files, tried.files);
  call.workspace.set_working_copy(files);
  if (conflicts.empty()) return formatted("Merged try {}.\n", tried.id);
  return formatted(
      "Merged try {}, but both changed the same lines of {}. Search for <<<<<<<, and `edit` each place.\n",
      tried.id, join(conflicts, ", "));
}

// The assembler knows neither of these.
std::string footprint_text(const Call& call, const Build& build) {
  if (build.problem->operation().guide == nullptr) return "";
  const Footprint footprint =
      guide_of(*build.problem).footprint(*build.problem, *compile_now(call, build.program));
  const int most = target_of(call).device.shared_per_block;
  if (footprint.shared_bytes > most)
    fail(Cause::kCompile, "it asks for {} bytes of shared memory; a block has {}", footprint.shared_bytes,
         most);
  return formatted(" {} threads, {} of {} bytes of shared memory; {}\n", footprint.threads,
                   footprint.shared_bytes, most, footprint.work);
}

// All are submitted at once. One that fails does not hide the others.
std::string compile_tool(Call& call) {
  const Machine& machine = call.toolbox.machine;
  const bool all = call.number("problem", 1) == 0;
  const int64_t configs = call.number("configs", 1);
  if (configs < 0) fail(Cause::kBadInput, "configs is {}; expected a count, or 0 for all", configs);
  std::vector<Build> builds;
  const int first = all ? 0 : problem_index(call);
  for (int index = first; index < (all ? std::ssize(call.workspace.task().problems) : first + 1); ++index) {
    const std::vector<Build> own = builds_of(call, index);
    builds.insert(builds.end(), own.begin(),
                  configs == 0 ? own.end() : own.begin() + std::min(configs, std::ssize(own)));
  }
  std::map<std::string, std::shared_future<std::string>> logs;  // By source.
  for (const Build& build : builds) {
    if (!logs.contains(build.program.source))
      logs[build.program.source] = machine.compile_for_log(build.program);
  }

  std::string text;
  std::set<std::string> failures;
  for (const Build& build : builds) {
    text += build.title + "\n";
    const auto log = logs.extract(build.program.source);
    if (log.empty()) continue;
    try {
      text += compile_digest(await_compiler(machine.host, log.mapped()));
      text += footprint_text(call, build);
    } catch (const Error& error) {
      if (error.cause() != Cause::kCompile) throw;
      text += failures.emplace(error.what()).second ? compile_digest(error.what()) : "It fails as above.\n";
    }
  }
  if (!failures.empty()) throw Error(Cause::kCompile, text);
  return text;
}

std::string sass_tool(Call& call) {
  const Build build = builds_of(call, problem_index(call)).at(0);
  const Sass lines = disassemble(*compile_now(call, build.program));
  std::string text = build.title + "\n";
  if (call.has("text")) {
    const std::string wanted = call.text("text");
    for (size_t i = 0; i < lines.size(); ++i) {
      if (std::ranges::any_of(split(wanted, '|'), [&](auto part) { return has_part(lines[i], part); }))
        text += formatted("{}\t{}\n", i + 1, lines[i]);
    }
    return text + formatted("[there are {} lines in all]\n", lines.size());
  }
  if (call.number("brief", 0) != 0) {
    const auto [first, last] = page_of(call, std::ssize(lines));
    return text + skeleton(lines, first, last);
  }
  return text + (call.has("from") || call.has("lines") ? numbered_page(call, lines) : outline(lines));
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
      {"list",
       "The family's files, the built-in headers, and the notes on the hardware.",
       {{"under", kText, kOptional, "All files whose paths begin so."}},
       list_tool},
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
       "Compiles the working copy, and gives errors, warnings, registers, spills and shared memory. It is "
       "not a try.",
       {{"problem", kInteger, kOptional, "Its number in the task; 1 by default, and 0 for all."},
        {"configs", kInteger, kOptional,
         "How many of the configs that a try is timed at; 1 by default, and 0 for all."},
        kSettings},
       compile_tool},
      {"sass",
       "The working copy's machine code: an outline of its kernels and their loops, unless you ask for "
       "lines.",
       {kProblem,
        kSettings,
        kFrom,
        kLines,
        {"brief", kInteger, kOptional,
         "1 shows only products, copies, waits and branches, and counts the rest."},
        {"text", kText, kOptional, "Only the lines that contain this, or one of A|B."}},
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
