// What "fast" means. It is stored with every result.
#pragma once

#include <string>
#include <string_view>

namespace tilehound {

enum class Mode {
  kMixed,    // Device time of a call that follows an ordinary kernel, in a CUDA graph.
  kOffline,  // Device time of a call that follows another like it, in a CUDA graph.
  kServer,   // Host time from call to completion, after the GPU has idled.
};

struct Objective {
  Mode mode = Mode::kMixed;
  int gap_us = 5000;  // Mean idle time before a call. Only Mode::kServer has one.
};

std::string_view to_string(Mode mode);
Mode parse_mode(std::string_view text);

// The key in databases: "mixed", "offline", "server:gap_us=5000".
std::string to_string(const Objective& objective);
Objective parse_objective(std::string_view text);

}  // namespace tilehound
