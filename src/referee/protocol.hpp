// The messages between the referee and its worker. Both are the same program, so nothing is versioned.
//
// Each request gets one last reply. A request that runs kernels first gets Reply::Status::kStarted, once all
// that can be slow or fail through no fault of theirs is done. The time limit runs from there. If the checks'
// own kernels have to be compiled later, kCompiling stops it, and another kStarted begins it anew.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/error.hpp"
#include "jit/program.hpp"
#include "ops/objective.hpp"
#include "ops/result.hpp"

namespace tilehound::referee {

enum class Task { kOpen, kScreen, kRace, kJudge, kVerify, kQuit };

struct Request {
  Task task = Task::kQuit;
  int gpu = 0;
  std::string problem;
  Objective objective;
  // Task::kJudge and Task::kVerify take one. A kernel that this worker has been sent before has no image.
  std::vector<jit::Cubin> kernels;
};

struct Reply {
  enum class Status { kStarted, kCompiling, kDone, kFailed };

  Status status = Status::kDone;
  Cause cause = Cause::kInternal;  // With Status::kFailed, as is `error`.
  std::string error;
  Versions versions;  // For Task::kOpen.
  std::vector<Verdict> verdicts;
  Comparison comparison;  // For Task::kJudge.
};

std::string encode(const Request& request);
std::string encode(const Reply& reply);

// They throw Cause::kInternal for a damaged message.
Request decode_request(std::string_view message);
Reply decode_reply(std::string_view message);

}  // namespace tilehound::referee
