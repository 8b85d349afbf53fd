#include "emit/emit.hpp"

#include <algorithm>
#include <cctype>
#include <set>

#include "base/error.hpp"
#include "base/format.hpp"
#include "base/hash.hpp"
#include "evolve/sass.hpp"
#include "ops/guide.hpp"
#include "ops/operation.hpp"
#include "ops/workbench.hpp"
#include "referee/race.hpp"

namespace tilehound::emit {
namespace {

using Values = std::map<std::string, std::string, std::less<>>;

std::string filled_in(std::string_view pattern, const Values& values) {
  std::string text;
  bool is_name = false;
  for (const std::string_view piece : split(pattern, '@')) {
    const auto value = values.find(piece);
    if (is_name && value == values.end()) fail(Cause::kInternal, "there is no value for @{}@", piece);
    text += is_name ? value->second : piece;
    is_name = !is_name;
  }
  return text;
}

// A family may define its entry points in any namespace, but nvcc's host code looks for them in the global
// one.
std::string using_directives(const jit::Program& program, const Family& family) {
  constexpr std::string_view kKeyword = "namespace ";
  std::string directives;
  for (const std::string_view line : split(program.headers->files.at(family.source_path), '\n')) {
    if (!line.starts_with(kKeyword) || !line.ends_with('{') || line == "namespace {") continue;
    const std::string_view name =
        line.substr(kKeyword.size(), line.find_first_of(" {", kKeyword.size()) - kKeyword.size());
    directives += formatted("using namespace {};\n", name);
  }
  return directives;
}

// With names of its own, so that a program can hold several kernels.
std::string renamed_source(const jit::Program& program, const Request& request) {
  std::string source = "// Names of its own, so that a program can hold several kernels.\n";
  std::vector<std::string> symbols = evolve::kernels_in(request.cubin);
  symbols.emplace_back("tilehound_launch");
  for (const std::string& symbol : symbols)
    source +=
        formatted("#define {} {}{}\n", symbol, name_of(request.problem), symbol.substr(symbol.find('_')));
  source += formatted("#define Config {}_config\n", name_of(request.problem));
  return source + "\n#pragma nv_diag_suppress 186  // A knob of 0 makes some loops empty.\n\n" +
         program.source + using_directives(program, *request.config.family);
}

// An initialiser of the stand-in for jit::Cubin.
std::string linked_cubin(const jit::Cubin& cubin) {
  const auto entry = [](const std::string& kernel) {
    return formatted("{{\"{0}\", (const void*){0}}}", kernel);
  };
  return formatted("{{.image = {{.linked = {{\n      {}}}}},\n      .description = &tilehound_launch}}",
                   join(evolve::kernels_in(cubin), ",\n      ", entry));
}

Values values_of(const Request& request, const jit::Program& program) {
  const auto& [problem, target, config, cubin, tuned_us] = request;
  const Mode mode = target.objective.mode == Mode::kOffline ? Mode::kOffline : Mode::kMixed;
  const bool comparable = tuned_us > 0 && mode == target.objective.mode;
  Values values{{"name", name_of(problem)},
                {"label", problem.label()},
                {"config", to_string(config)},
                {"gpu", target.device.name},
                {"architecture", program.architecture.substr(program.architecture.find('_') + 1)},
                {"clusters", join(target.device.clusters, ", ")},
                {"sm_limit", std::to_string(target.objective.constraints.sms)},
                {"op", std::string(problem.operation().name)},
                {"shape_of", std::string(problem.operation().name)},
                {"program", renamed_source(program, request)},
                {"cubin", linked_cubin(cubin)},
                {"mode", std::string(to_string(mode))},
                {"calls", std::to_string(referee::calls_per_sample(problem, {target.device, {.mode = mode}},
                                                                   referee::kFullSample))},
                {"tuned_us", formatted("{:.6g}", comparable ? tuned_us : 0)}};
  for (auto& [name, text] : guide_of(problem).standalone_values(problem)) values[name] = std::move(text);
  return values;
}

void append_expanded(std::string_view text, const jit::Headers& headers, std::set<std::string>& seen,
                     std::string& listing) {
  if (text.ends_with('\n')) text.remove_suffix(1);
  for (const std::string_view line : split(text, '\n')) {
    const auto header = headers.files.find(jit::quoted_include(line));
    if (header == headers.files.end()) {
      if (line != "#pragma once") listing.append(line).append("\n");
    } else if (seen.insert(header->first).second) {
      listing += formatted("// ==== {}\n", header->first);
      append_expanded(header->second, headers, seen, listing);
      listing += formatted("// ==== end of {}\n", header->first);
    }
  }
}

}  // namespace

std::string name_of(const Problem& problem) {
  constexpr size_t kLongest = 64;
  const std::string operation(problem.operation().name);
  const std::string label = problem.label();
  std::string name = label.starts_with(operation) ? label : operation + " " + label;
  // Where more than blanks is lost, two problems could come to share a name.
  const bool plain = name.size() <= kLongest && std::ranges::all_of(name, [](unsigned char c) {
                       return std::isalnum(c) != 0 || c == ' ' || c == '=' || c == '+';
                     });
  std::ranges::replace_if(
      name, [](unsigned char c) { return std::isalnum(c) == 0; }, '_');
  name.resize(std::min(name.size(), kLongest));
  if (!plain) name += "_" + content_hash(problem.text()).substr(0, 6);
  name.erase(std::unique(name.begin(), name.end(), [](char a, char b) { return a == '_' && b == '_'; }),
             name.end());
  return name;
}

Files standalone_files(const Request& request) {
  const std::string own_folder = formatted("templates/{}/", request.problem.operation().name);
  if (!embedded_sources().contains(own_folder + "launcher.cpp.in")) {
    fail(Cause::kUnavailable, "{} has no standalone launcher; `explain --show source` prints its kernel",
         request.problem.operation().title);
  }
  std::vector<std::string> roots{"example.cu", "kernel.cu", "launcher.cpp"};
  if (embedded_sources().contains(own_folder + "referee.cpp.in")) roots.emplace_back("referee.cpp");
  const jit::Program program = request.problem.program(request.target.device, request.config);
  Values values = values_of(request, program);
  values["sources"] = join(roots, " ");

  Files known = embedded_sources();
  known.insert(program.headers->files.begin(), program.headers->files.end());
  Files files;
  std::vector<std::string> names{"kernel.h", "Makefile", "README.md"};
  names.insert(names.end(), roots.begin(), roots.end());
  for (const std::string& name : names) {
    auto pattern = known.find(formatted("{}{}.in", own_folder, name));
    if (pattern == known.end()) pattern = known.find(formatted("templates/{}.in", name));
    if (known.contains(name))
      fail(Cause::kBadInput, "the family has a file {}, as emit has; rename it", name);
    files[name] = known[name] = filled_in(pattern->second, values);
  }
  for (const std::string& root : roots) {
    const jit::HeadersPtr headers = jit::collect_headers(root, known);
    files.insert(headers->files.begin(), headers->files.end());
  }
  // The C API's header, for its limits. It includes the others in angle brackets.
  for (const auto& file : embedded_sources()) {
    if (file.first.starts_with("tilehound/") && files.contains("tilehound/tilehound.h")) files.insert(file);
  }
  return files;
}

Programs check_programs(const Request& request, const Files& files) {
  Programs programs = guide_of(request.problem).helpers(request.problem, request.target.device);
  for (const auto& [name, text] : files) {
    if (!name.starts_with("ops/") || !name.ends_with(".cpp")) continue;
    for (const std::string_view piece : split(text, '"')) {
      if (!piece.starts_with("check/") || !piece.ends_with(".cuh")) continue;
      programs.emplace(formatted("{}.cubin", piece.substr(0, piece.rfind('.'))),
                       check_program(std::string(piece), request.target.device));
    }
  }
  return programs;
}

std::string source_listing(const jit::Program& program) {
  std::string listing;
  std::set<std::string> seen;
  append_expanded(program.source, *program.headers, seen, listing);
  return listing;
}

}  // namespace tilehound::emit
