#include "evolve/external.hpp"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <cstdlib>
#include <fstream>
#include <thread>

#include "base/error.hpp"
#include "base/files.hpp"
#include "base/subprocess.hpp"

namespace tilehound::evolve {
namespace {

constexpr std::chrono::minutes kProgramLimit{2};
constexpr size_t kQuotedOutput = 1000;

std::string find_program(const std::string& name) {
  const std::string folders =
      formatted("{}:{}/bin:/usr/local/cuda/bin", environment("PATH"), environment("CUDA_HOME"));
  for (const std::string_view folder : split(folders, ':')) {
    std::string file = formatted("{}/{}", folder, name);
    if (folder.starts_with('/') && access(file.c_str(), X_OK) == 0) return file;
  }
  fail(Cause::kUnavailable, "{} is not installed, or not on the PATH", name);
}

// False if it failed, or was stopped.
bool ends_well(pid_t child, int worst_status) {
  const auto deadline = std::chrono::steady_clock::now() + kProgramLimit;
  int status = -1;
  while (waitpid(child, &status, WNOHANG) == 0) {
    if (std::chrono::steady_clock::now() > deadline) kill(child, SIGKILL);
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  return WIFEXITED(status) && WEXITSTATUS(status) <= worst_status;
}

}  // namespace

ScratchFolder::ScratchFolder() {
  std::string name = std::filesystem::temp_directory_path() / "tilehound-XXXXXX";
  if (mkdtemp(name.data()) == nullptr)
    fail(Cause::kStorage, "cannot make {}; set TMPDIR to a writable folder", name);
  path_ = name;
}

ScratchFolder::~ScratchFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

std::filesystem::path ScratchFolder::write(std::string_view name, std::string_view bytes) const {
  if (!(std::ofstream(path_ / name) << bytes << std::flush))
    fail(Cause::kStorage, "cannot write in {}; set TMPDIR to a folder with room", path_.string());
  return path_ / name;
}

std::string output_of(const std::vector<std::string>& words, std::string_view input, int worst_status) {
  const std::string program = find_program(words.at(0));

  const ScratchFolder scratch;
  const std::filesystem::path in = scratch.write("in", input);
  const std::filesystem::path out = scratch / "out";
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, in.c_str(), O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, out.c_str(), O_WRONLY | O_CREAT, 0600);
  posix_spawn_file_actions_adddup2(&actions, STDOUT_FILENO, STDERR_FILENO);
  pid_t child = -1;
  const int error = posix_spawn(&child, program.c_str(), &actions, nullptr, argv_of(words).data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0)
    fail(Cause::kUnavailable, "cannot start {}: {}", program, std::generic_category().message(error));

  const bool succeeded = ends_well(child, worst_status);
  std::string output = read_file(out);
  if (!succeeded) fail(Cause::kUnavailable, "{} failed: {}", words[0], output.substr(0, kQuotedOutput));
  return output;
}

}  // namespace tilehound::evolve
