// What "fast" means. It is stored with every result.
#pragma once

#include <limits>
#include <string>
#include <string_view>

#include "tilehound/tilehound.h"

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

constexpr int kMostSms = TILEHOUND_MAX_SMS;

// What a call costs besides time.
struct Usage {
  double workspace_mib = 0;
  double kernels = 0;
  double error = 0;  // The largest on random inputs, as a share of what the referee allows.

  static Usage of(size_t scratch_bytes, int kernels) {
    return {static_cast<double>(scratch_bytes) / (1 << 20), static_cast<double>(kernels)};
  }

  bool operator==(const Usage&) const = default;
};

struct Resource {
  const char* name;
  double Usage::*member;
  double least;  // Every call takes this much, so it carries no penalty.
};
constexpr Resource kResources[] = {{"workspace_mib", &Usage::workspace_mib, 0},
                                   {"kernels", &Usage::kernels, 1},
                                   {"error", &Usage::error, 0}};

constexpr double kNoLimit = std::numeric_limits<double>::infinity();

struct Objective {
  Mode mode = Mode::kMixed;
  int gap_us = 5000;  // Mean idle time before a call. Only Mode::kServer has one.
  Constraints constraints;
  bool warm = false;  // Every call has the same operands, and finds in L2 what the last left there.
  Usage penalties;    // For each unit, as a share of the kernel's time.
  Usage limits{kNoLimit, kNoLimit, kNoLimit};

  bool minds(double Usage::*resource) const {
    return penalties.*resource > 0 || limits.*resource != kNoLimit;
  }
  bool operator==(const Objective&) const = default;
};

// What a kernel's time is multiplied by when it is ranked.
double penalty_factor(const Objective& objective, const Usage& usage);
// Which limit that is beyond; empty if none.
std::string excess(const Objective& objective, const Usage& usage);

// The settings that only a reward file gives, as in "warm=1,limit_kernels=1"; empty if there are none.
std::string reward_settings(const Objective& objective);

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
