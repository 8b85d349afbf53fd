#include "base/sandbox.hpp"

#include <linux/audit.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace tilehound {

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
