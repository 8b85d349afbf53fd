// run. This process becomes the program, so its signals, streams and exit status are the program's own.
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <fstream>

#include "base/error.hpp"
#include "base/files.hpp"
#include "base/library.hpp"
#include "base/subprocess.hpp"
#include "commands.hpp"
#include "console.hpp"
#include "dropin/settings.hpp"
#include "inputs.hpp"

namespace tilehound::cli {
namespace {

// At the end, because some preloaded libraries, such as a sanitizer's, must come first.
void append_to_variable(const char* name, const std::string& entry) {
  const std::string before = environment(name);
  setenv(name, (before.empty() ? entry : before + ":" + entry).c_str(), 1);
}

void preload(const std::filesystem::path& library) {
  const std::string path = library;
  if (path.find(':') != std::string::npos) {
    fail(Cause::kUnavailable, "the loader cannot preload {}; move it to a path without a colon", path);
  }
  // A blank ends an entry of LD_PRELOAD, but not one of LD_LIBRARY_PATH.
  const bool has_blank = path.find(' ') != std::string::npos;
  if (has_blank) append_to_variable("LD_LIBRARY_PATH", library.parent_path());
  append_to_variable("LD_PRELOAD", has_blank ? dropin::kLibraryName : path);
}

// Fails now, and not an hour into the program, if rows cannot be added to the file.
void prepare_record(const std::filesystem::path& path) {
  if (std::filesystem::exists(path) && !std::filesystem::is_regular_file(path)) {
    fail(Cause::kBadInput, "--record is {}; expected an ordinary file", path.string());
  }
  if (!std::ofstream(path, std::ios::app)) {
    fail(Cause::kStorage, "cannot write to {}: {}", path.string(), std::generic_category().message(errno));
  }
  std::ifstream file(path);
  std::string start(dropin::kRecordHeader.size(), '\0');
  if (file.read(start.data(), std::ssize(start)).gcount() == 0) return;
  if (start != dropin::kRecordHeader) {
    fail(Cause::kBadInput, "{} holds something other than a recording; name a new file", path.string());
  }
  // An editor may have dropped the last line's end.
  if (file.seekg(-1, std::ios::end).get() != '\n') std::ofstream(path, std::ios::app) << '\n';
  note(formatted("adding to the calls that {} holds already", path.string()));
}

}  // namespace

Exit run_command(const Arguments& arguments) {
  if (arguments.program.empty())
    fail(Cause::kBadInput, "expected a program, as in: tilehound run -- python serve.py");
  if (arguments.constraints.sms > 0)
    setenv(kSmsVariable, std::to_string(arguments.constraints.sms).c_str(), 1);
  if (arguments.constraints.batch_invariant) setenv(kBatchInvariantVariable, "1", 1);
  const bool constrained = serving_constraints().any();
  if (open_existing(arguments) == nullptr && arguments.record.empty() && !constrained) {
    note(formatted("{} has no winners, so cuBLAS runs every call; use --record, and tune that file",
                   arguments.database.string()));
  }
  preload(own_library(dropin::kLibraryName));
  // The paths are absolute, because the program may change its folder. The default database stays unnamed,
  // because the C library takes a named one that is missing for an error.
  if (db::environment_path() || arguments.database != db::default_path()) {
    setenv("TILEHOUND_DB", std::filesystem::absolute(arguments.database).c_str(), 1);
  }
  if (!arguments.record.empty()) {
    prepare_record(arguments.record);
    setenv(dropin::kRecordVariable, std::filesystem::absolute(arguments.record).c_str(), 1);
  }
  if (arguments.objective)
    setenv(dropin::kModeVariable, std::string(to_string(arguments.objective->mode)).c_str(), 1);

  const std::vector<std::string>& words = arguments.program;
  std::signal(SIGXFSZ, SIG_DFL);  // main() ignores it, and the program would inherit that.
  execvp(words.front().c_str(), argv_of(words).data());
  const int error = errno;
  note(formatted("cannot run \"{}\": {}", words.front(), std::generic_category().message(error)));
  return error == ENOENT ? Exit::kNoSuchProgram : Exit::kCannotStart;
}

}  // namespace tilehound::cli
