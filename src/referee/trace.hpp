// Where the worker's time goes. The worker has one thread, and nothing here is thread-safe.
#pragma once

#include <chrono>
#include <string_view>

namespace tilehound::referee {

// Counts its own lifetime under `name`, within the phases that are open around it. GPU work counts where the
// host waits for it.
class Phase {
 public:
  explicit Phase(std::string_view name);
  Phase(const Phase&) = delete;
  Phase& operator=(const Phase&) = delete;
  ~Phase();

 private:
  size_t outer_length_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

// To standard error, if TILEHOUND_REFEREE_TRACE is 1.
void print_trace_if_asked();

}  // namespace tilehound::referee
