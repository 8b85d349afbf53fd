// Child processes that exchange whole messages with their parent.
#pragma once

#include <sys/types.h>

#include <chrono>
#include <optional>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

namespace tilehound {

// This program again, started with `arguments`. The child dies with its parent and ignores Ctrl-C. What it
// prints goes to standard error, so that it cannot get into the parent's results.
class Subprocess {
 public:
  explicit Subprocess(const std::vector<std::string>& arguments);
  Subprocess(const Subprocess&) = delete;
  Subprocess& operator=(const Subprocess&) = delete;
  ~Subprocess();  // Kills the child.

  // False if the child is gone.
  bool send(std::string_view message);

  struct Reply {
    enum class Status { kReceived, kTimedOut, kDied } status = Status::kDied;
    std::string text;  // The message, or how the child ended.
  };
  // After a timeout, the next call carries on with the same message.
  Reply receive(std::chrono::milliseconds limit);

  // The memory that it uses now; 0 if it is gone.
  size_t resident_bytes() const;

 private:
  void end_child();

  pid_t pid_ = -1;  // -1 once the child has been reaped.
  int socket_ = -1;
  std::thread keeper_;  // Starts the child, and lives as long as it does.
  std::string inbox_;   // The part of a message that has arrived.
  std::string ending_;  // How the child ended.
};

// For exec, which changes none of the words. It points into them, and ends with a null.
std::vector<char*> argv_of(const std::vector<std::string>& words);

// The child's side. Nothing once the parent has closed the channel.
std::optional<std::string> receive_from_parent();
void send_to_parent(std::string_view message);

// For a child that handles untrusted input. From now on this thread can only compute, and use the descriptors
// that are open. To it, no file exists. False where the kernel has no seccomp filters.
bool enter_sandbox();

}  // namespace tilehound
