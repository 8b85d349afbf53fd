// emit: kernels as folders of source files.
#include "base/error.hpp"
#include "base/files.hpp"
#include "chosen.hpp"
#include "commands.hpp"
#include "emit/emit.hpp"
#include "jit/pool.hpp"
#include "listings.hpp"

namespace tilehound::cli {
namespace {

// People edit what they emit, so no file is replaced unless it is asked for.
void require_room_for(const std::filesystem::path& folder, const emit::Files& files) {
  for (const auto& [name, text] : files) {
    std::error_code ignored;
    if (!std::filesystem::exists(std::filesystem::symlink_status(folder / name, ignored)) ||
        read_file(folder / name) == text)
      continue;
    fail(Cause::kBadInput,
         "{} is there already, and differs; name another folder, or replace it with --force",
         (folder / name).string());
  }
}

emit::Files files_of(const emit::Request& request, jit::CompilePool& pool) {
  emit::Files files = emit::standalone_files(request);
  std::map<std::string, search::PendingCubin> checks;
  for (const auto& [path, program] : emit::check_programs(request, files))
    checks[path] = pool.submit(program);
  for (const auto& [path, cubin] : checks) files[path] = cubin.get()->image;
  return files;
}

}  // namespace

Exit emit_command(const Arguments& arguments, const sources::Workload& workload) {
  const auto [kernels, status] = choose_kernels(workload, arguments);
  if (kernels.empty()) return status;

  Listing listing{.columns = {{"problem"}, {"kernel"}, {"folder"}, {"config"}}};
  std::vector<std::pair<std::filesystem::path, emit::Files>> folders;
  jit::CompilePool pool(arguments.jobs);
  for (const Chosen& chosen : kernels) {
    const Problem& problem = *chosen.entry.problem;
    const double tuned_us = chosen.comparison ? chosen.comparison->us : 0;
    const std::string name = emit::name_of(problem);
    const auto& [folder, files] = folders.emplace_back(
        workload.entries.size() == 1 ? arguments.output : arguments.output / name,
        files_of({problem, chosen.target, chosen.config, *chosen.cubin, tuned_us}, pool));
    if (!arguments.force) require_room_for(folder, files);

    const std::string config = to_string(chosen.config);
    listing.lines.push_back(
        {problem.label(), choice_text(chosen.choice), folder.string(), short_config(config)});
    Row& row = listing.rows.emplace_back(entry_row(chosen.entry));
    append(row, target_row(chosen.target.objective, chosen.target.device.name));
    append(row, {{"config", config},
                 {"kernel", choice_name(chosen.choice)},
                 {"tilehound_us", known(tuned_us)},
                 {"name", name},
                 {"folder", folder.string()}});
  }
  for (const auto& [folder, files] : folders) {
    for (const auto& [name, text] : files) write_file_atomically(folder / name, text);
  }
  listing.summary.push_back(
      formatted("For the {}. In a folder, `make && ./example` checks and times its kernel.",
                kernels.front().target.device.name));
  print(listing, arguments.format);
  return status;
}

}  // namespace tilehound::cli
