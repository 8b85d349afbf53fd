#include "crashes.hpp"

#include <gtest/gtest.h>
#include <sys/ptrace.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <set>

#include "support/temp_folder.hpp"

namespace tilehound::evolve {

int for_each_crash(const std::filesystem::path& folder, const std::function<void()>& action,
                   const std::function<void(const std::filesystem::path&)>& check) {
  namespace fs = std::filesystem;
  const pid_t child = fork();
  if (child == 0) {
    if (ptrace(PTRACE_TRACEME, 0, nullptr, nullptr) != 0) _exit(1);
    raise(SIGSTOP);
    [&]() noexcept { action(); }();
    _exit(0);
  }
  int copies = 0;
  int status = 0;
  std::set<fs::path> checked;
  while (waitpid(child, &status, 0) == child && WIFSTOPPED(status)) {
    const std::set<fs::path> paths(fs::recursive_directory_iterator(folder), {});
    if (std::exchange(checked, paths) != paths) {
      const TempFolder copy;
      fs::copy(folder, copy.path(), fs::copy_options::recursive);
      EXPECT_NO_THROW(check(copy.path())) << ::testing::PrintToString(paths);
      ++copies;
    }
    if (WSTOPSIG(status) != SIGSTOP && WSTOPSIG(status) != SIGTRAP) kill(child, SIGKILL);
    ptrace(PTRACE_SYSCALL, child, nullptr, nullptr);
  }
  EXPECT_EQ(status, 0) << "the action failed, or could not be traced";
  return copies;
}

}  // namespace tilehound::evolve
