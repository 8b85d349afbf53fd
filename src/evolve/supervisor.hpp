// The agent's supervisor. It watches for stalls, repeats and runs of failures, and says what to do instead.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "evolve/dialect.hpp"
#include "evolve/workspace.hpp"

namespace tilehound::evolve {

class Supervisor {
 public:
  // Those before `first_try` are an earlier run's.
  explicit Supervisor(size_t first_try) : first_try_(first_try) {}

  void saw_call(const ToolCall& call, const Answer& answer);
  void saw_cut_off_reply() { ++failures_in_a_row_; }

  // What it noticed, and a direction that differs each time. The agent then starts afresh from the best
  // version.
  std::optional<std::string> intervene(const Workspace& workspace);

 private:
  std::optional<std::string> trouble(const Workspace& workspace) const;

  size_t first_try_;  // Since the last intervention.
  size_t interventions_ = 0;
  // Since the last try.
  size_t tries_seen_ = 0;
  int calls_ = 0;
  int failures_in_a_row_ = 0;
  std::map<std::string, int> repeats_;  // Of the same call with the same answer.
};

}  // namespace tilehound::evolve
