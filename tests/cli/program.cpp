#include "program.hpp"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <thread>

#include "base/files.hpp"

namespace tilehound::cli {

nlohmann::json Result::rows() const {
  nlohmann::json parsed = nlohmann::json::parse(out, nullptr, false);
  if (!parsed.is_array())
    throw std::runtime_error("expected a JSON array; " + ::testing::PrintToString(*this));
  return parsed;
}

std::ostream& operator<<(std::ostream& stream, const Result& result) {
  return stream << "status " << result.status << "\n-- stdout\n" << result.out << "-- stderr\n" << result.err;
}

bool contains(std::string_view text, std::string_view part) { return text.find(part) != std::string::npos; }

::testing::AssertionResult ended(const Result& result, int status, std::string_view message) {
  if (result.status == status && contains(result.err, message)) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure()
         << "expected status " << status << " and \"" << message << "\"; got " << result;
}

Process::Process(const Words& arguments, const std::filesystem::path& out,
                 const std::filesystem::path& program) {
  Words words{program};
  words.insert(words.end(), arguments.begin(), arguments.end());
  std::vector<char*> argv;
  for (std::string& word : words) argv.push_back(word.data());
  argv.push_back(nullptr);

  const std::filesystem::path own_out = folder_.write("out", "");
  const std::filesystem::path own_err = folder_.write("err", "");
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, (out.empty() ? own_out : out).c_str(), O_WRONLY,
                                   0);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, own_err.c_str(), O_WRONLY, 0);
  const int error = posix_spawnp(&pid_, argv[0], &actions, nullptr, argv.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) throw std::system_error(error, std::generic_category(), words[0]);
}

Process::~Process() {
  if (pid_ <= 0) return;
  send(SIGKILL);
  waitpid(pid_, nullptr, 0);
}

bool Process::runs_until(const std::function<bool()>& condition) const {
  while (!condition()) {
    siginfo_t ending{};
    if (waitid(P_PID, pid_, &ending, WEXITED | WNOHANG | WNOWAIT) != 0 || ending.si_pid != 0) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  return true;
}

void Process::send(int signal) const {
  if (pid_ > 0) kill(pid_, signal);
}

Result Process::wait() {
  int status = 0;
  if (pid_ <= 0 || waitpid(std::exchange(pid_, -1), &status, 0) < 0)
    throw std::logic_error("no process to wait for");
  return {.status = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status),
          .out = read_file(folder_ / "out"),
          .err = read_file(folder_ / "err")};
}

}  // namespace tilehound::cli
