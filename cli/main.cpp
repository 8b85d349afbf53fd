#include <cerrno>
#include <csignal>
#include <cstdio>
#include <string_view>
#include <system_error>

#include "arguments.hpp"
#include "base/error.hpp"
#include "console.hpp"
#include "evolve/inspection.hpp"
#include "inputs.hpp"
#include "jit/pool.hpp"
#include "referee/referee.hpp"

namespace tilehound::cli {
namespace {

Exit run(int argc, const char* const* argv) {
  // A file that outgrows its limit is then a failed write with a message, like a full disk.
  std::signal(SIGXFSZ, SIG_IGN);
  try {
    const Arguments arguments = parse_arguments(argc, argv);
    const Exit status = arguments.command != nullptr ? arguments.command(arguments) : Exit::kDone;
    if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0) {
      fail(Cause::kStorage, "cannot write to standard output: {}", std::generic_category().message(errno));
    }
    return status;
  } catch (const Error& error) {
    note(error.what());
    return exit_status(error);
  } catch (const std::exception& error) {
    note(error.what());
    return Exit::kFailed;
  }
}

}  // namespace
}  // namespace tilehound::cli

int main(int argc, char** argv) {
  const std::string_view command = argc > 1 ? argv[1] : "";
  if (command == tilehound::referee::kWorkerCommand) return tilehound::referee::run_worker();
  if (command == tilehound::jit::kCompileWorkerCommand) return tilehound::jit::run_compile_worker();
  if (command == tilehound::evolve::kProfileWorkerCommand) {
    return tilehound::evolve::run_profile_worker({argv + 2, argv + argc});
  }
  return static_cast<int>(tilehound::cli::run(argc, argv));
}
