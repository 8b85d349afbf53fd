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

// What a kernel must keep to, however fast another is.
struct Constraints {
  int sms = 0;                   // The most SMs that a call may occupy; 0 for all.
  bool batch_invariant = false;  // A row's bits depend neither on the token count nor on the row's place.

  bool any() const { return sms > 0 || batch_invariant; }
  bool operator==(const Constraints&) const = default;
};

constexpr int kMostSms = 4096;

struct Objective {
  Mode mode = Mode::kMixed;
  int gap_us = 5000;  // Mean idle time before a call. Only Mode::kServer has one.
  Constraints constraints;
};

std::string_view to_string(Mode mode);
Mode parse_mode(std::string_view text);

// The key in databases: "mixed", "offline", "server:gap_us=5000", "mixed:sms=100,batch_invariant=1".
std::string to_string(const Objective& objective);
Objective parse_objective(std::string_view text);

// For messages: "at most 100 SMs, batch-invariant", or "no constraints".
std::string describe(const Constraints& constraints);

// Those to serve under, with the environment standing in for a 0. Throws Cause::kBadInput.
constexpr const char* kSmsVariable = "TILEHOUND_SMS";
constexpr const char* kBatchInvariantVariable = "TILEHOUND_BATCH_INVARIANT";
Constraints serving_constraints(int sms = 0, int batch_invariant = 0);

}  // namespace tilehound
