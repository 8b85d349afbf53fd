#include "base/subprocess.hpp"

#include <fcntl.h>
#include <linux/audit.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <fstream>
#include <future>
#include <system_error>
#include <vector>

#include "base/error.hpp"
#include "base/files.hpp"

namespace tilehound {
namespace {

// The child's end of the channel. A message is its length, then its bytes.
constexpr int kChannel = 3;
using Length = uint64_t;

bool send_bytes(int socket, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t sent = ::send(socket, bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (sent < 0 && errno != EINTR) return false;
    if (sent > 0) bytes.remove_prefix(sent);
  }
  return true;
}

bool send_message(int socket, std::string_view message) {
  const Length length = message.size();
  return send_bytes(socket, {reinterpret_cast<const char*>(&length), sizeof length}) &&
         send_bytes(socket, message);
}

// Bytes that have yet to arrive: of the length if that is incomplete, else of the message.
size_t missing_bytes(const std::string& inbox) {
  if (inbox.size() < sizeof(Length)) return sizeof(Length) - inbox.size();
  Length length = 0;
  std::memcpy(&length, inbox.data(), sizeof length);
  return length - (inbox.size() - sizeof length);
}

// Never reads past the current message. False once the other side is gone.
bool receive_some(int socket, std::string& inbox) {
  constexpr size_t kChunk = 256 << 10;
  const size_t size = inbox.size();
  const size_t wanted = std::min(missing_bytes(inbox), kChunk);
  inbox.resize(size + wanted);
  const ssize_t count = recv(socket, &inbox[size], wanted, 0);
  const bool interrupted = count < 0 && errno == EINTR;
  inbox.resize(size + std::max<ssize_t>(count, 0));
  return count > 0 || interrupted;
}

// Between fork and exec, where a copy of a multi-threaded process may make only async-signal-safe calls.
[[noreturn]] void become_child(pid_t parent, int channel, char* const* argv) {
  // The kernel sends this, so it also ends a child that is stuck inside the GPU's driver.
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != parent) _exit(1);
  signal(SIGINT, SIG_IGN);
  dup2(channel, kChannel);
  fcntl(kChannel, F_SETFD, 0);
  dup2(STDERR_FILENO, STDOUT_FILENO);
  // This name still leads to the running program after its file has been replaced.
  execv("/proc/self/exe", argv);
  _exit(127);
}

// The death signal fires when the thread that forked ends, not its process. So each child gets a thread that
// does nothing but outlive it. `started` gets the child's id, or minus the error number.
void keep_child(const std::vector<std::string>& command, int channel, std::promise<pid_t> started) {
  const std::vector<char*> argv = argv_of(command);

  const pid_t parent = getpid();
  const pid_t child = fork();
  if (child == 0) become_child(parent, channel, argv.data());
  const pid_t result = child > 0 ? child : -errno;
  close(channel);
  started.set_value(result);

  // The child is left unreaped, so that its id cannot be reused while its owner may still signal it.
  siginfo_t info{};
  while (child > 0 && waitid(P_PID, child, &info, WEXITED | WNOWAIT) != 0 && errno == EINTR) continue;
}

[[noreturn]] void fail_to_start(int code) {
  fail(Cause::kInternal, "cannot start a child process: {}", std::generic_category().message(code));
}

}  // namespace

Subprocess::Subprocess(const std::vector<std::string>& arguments) {
  std::vector<std::string> command = {executable_path()};
  command.insert(command.end(), arguments.begin(), arguments.end());

  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) fail_to_start(errno);
  socket_ = ends[0];
  try {
    std::promise<pid_t> started;
    std::future<pid_t> child = started.get_future();
    keeper_ = std::thread(keep_child, std::move(command), ends[1], std::move(started));
    pid_ = child.get();
  } catch (const std::system_error& no_thread) {
    close(ends[1]);
    pid_ = -no_thread.code().value();
  }
  if (pid_ < 0) {
    if (keeper_.joinable()) keeper_.join();
    close(socket_);
    fail_to_start(-pid_);
  }
}

Subprocess::~Subprocess() {
  end_child();
  close(socket_);
}

// A child that is already on its way out keeps its own status.
void Subprocess::end_child() {
  if (pid_ < 0) return;
  kill(pid_, SIGKILL);
  keeper_.join();
  int status = 0;
  if (waitpid(std::exchange(pid_, -1), &status, 0) < 0) {
    ending_ = "ended";  // The program ignores SIGCHLD, so the system kept no status.
  } else if (WIFSIGNALED(status)) {
    ending_ = formatted("was killed by signal {} ({})", WTERMSIG(status), strsignal(WTERMSIG(status)));
  } else {
    ending_ = formatted("exited with status {}", WEXITSTATUS(status));
  }
}

bool Subprocess::send(std::string_view message) { return pid_ > 0 && send_message(socket_, message); }

Subprocess::Reply Subprocess::receive(std::chrono::milliseconds limit) {
  using std::chrono::milliseconds;
  using Clock = std::chrono::steady_clock;
  const Clock::time_point start = Clock::now();
  while (missing_bytes(inbox_) > 0) {
    const milliseconds left = limit - std::chrono::duration_cast<milliseconds>(Clock::now() - start);
    pollfd channel{.fd = socket_, .events = POLLIN};
    const int ready = poll(&channel, 1, static_cast<int>(std::clamp<int64_t>(left.count(), 0, INT32_MAX)));
    if (ready == 0 && left.count() <= INT32_MAX) return {Reply::Status::kTimedOut, ""};
    if (ready > 0 && !receive_some(socket_, inbox_)) {
      end_child();
      return {Reply::Status::kDied, ending_};
    }
  }
  return {Reply::Status::kReceived, std::exchange(inbox_, {}).substr(sizeof(Length))};
}

size_t Subprocess::resident_bytes() const {
  size_t mapped_pages = 0;
  size_t resident_pages = 0;
  std::ifstream(formatted("/proc/{}/statm", pid_)) >> mapped_pages >> resident_pages;
  return resident_pages * getpagesize();
}

std::vector<char*> argv_of(const std::vector<std::string>& words) {
  std::vector<char*> argv =
      mapped(words, [](const std::string& word) { return const_cast<char*>(word.c_str()); });
  argv.push_back(nullptr);
  return argv;
}

std::optional<std::string> receive_from_parent() {
  std::string inbox;
  while (missing_bytes(inbox) > 0) {
    if (!receive_some(kChannel, inbox)) return std::nullopt;
  }
  return inbox.substr(sizeof(Length));
}

// A failure means that the parent is gone, which the next receive_from_parent() reports.
void send_to_parent(std::string_view message) { send_message(kChannel, message); }

// Unlike namespaces and Landlock, a filter needs no privilege in a container, and works under gVisor.
bool enter_sandbox() {
  // None takes a path. NVRTC asks for the current folder and raises its limit on the stack, and the
  // sanitizers probe memory through a pipe.
  std::vector<uint32_t> allowed{
      SYS_brk,          SYS_mmap,           SYS_munmap,       SYS_mremap,      SYS_mprotect,
      SYS_madvise,      SYS_futex,          SYS_sched_yield,  SYS_recvfrom,    SYS_sendto,
      SYS_write,        SYS_writev,         SYS_pipe2,        SYS_close,       SYS_clock_gettime,
      SYS_getcwd,       SYS_prlimit64,      SYS_getpid,       SYS_gettid,      SYS_tgkill,
      SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_rt_sigreturn, SYS_sigaltstack, SYS_restart_syscall,
      SYS_exit,         SYS_exit_group};
#ifdef __aarch64__
  constexpr uint32_t kArchitecture = AUDIT_ARCH_AARCH64;
#else
  constexpr uint32_t kArchitecture = AUDIT_ARCH_X86_64;
  allowed.push_back(SYS_pipe);
#endif
  constexpr sock_filter kRefuse = BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | ENOENT);

  std::vector<sock_filter> filter{BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, arch)),
                                  BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, kArchitecture, 1, 0), kRefuse,
                                  BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr))};
  for (const uint32_t call : allowed) {
    filter.push_back(BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 1));
    filter.push_back(BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW));
  }
  filter.push_back(kRefuse);
  const sock_fprog program{static_cast<uint16_t>(filter.size()), filter.data()};
  return prctl(PR_SET_NO_NEW_PRIVS, 1L, 0L, 0L, 0L) == 0 &&
         prctl(PR_SET_SECCOMP, long{SECCOMP_MODE_FILTER}, &program) == 0;
}

}  // namespace tilehound
