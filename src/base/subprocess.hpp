// Child processes that exchange whole messages with their parent.
#pragma once

#include <sys/types.h>

#include <chrono>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace tilehound {

// This program again, started with `arguments`. The child dies with its parent and ignores Ctrl-C.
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
  Reply receive(std::chrono::milliseconds limit);

 private:
  pid_t pid_ = -1;
  int socket_ = -1;
};

// The child's side. Nothing once the parent has closed the channel.
std::optional<std::string> receive_from_parent();
void send_to_parent(std::string_view message);

}  // namespace tilehound
