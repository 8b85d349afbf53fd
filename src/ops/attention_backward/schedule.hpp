// How a call is cut into jobs, and in which order they go. Needs no GPU.
#pragma once

#include "attention_backward/launch.h"

namespace tilehound::attention_backward {

struct Timetable {
  BackwardSchedule schedule;
  double steps = 0;  // How long it is expected to take, in steps of one block.
};

// With variable lengths, the call's `queries` and `keys` are hints.
Timetable make_timetable(const BackwardLaunch& launch, const AttentionParams& call, int blocks);

}  // namespace tilehound::attention_backward
