// The three timing modes. Own kernels and baselines are timed by this code alike.
#pragma once

#include <memory>
#include <random>
#include <vector>

#include "gpu/handles.hpp"
#include "ops/objective.hpp"
#include "ops/trial.hpp"
#include "referee/race.hpp"

namespace tilehound::referee {

// Puts work on the workbench's stream.
using Enqueue = std::function<void()>;

// What outlives one stopwatch.
struct Track {
  Workbench& workbench;
  std::vector<gpu::Event> events;
  std::mt19937 random;
  // Records the work as a graph, and returns its launch. Only for work that a framework must capture itself,
  // since it allocates memory.
  std::function<Enqueue(const Enqueue&)> capture;
};

// A sample is `calls` calls, each on its own set of operands, which must have been filled.
std::unique_ptr<Stopwatch> make_stopwatch(Track& track, const Objective& objective,
                                          std::vector<TimedCall> contenders, int calls);

}  // namespace tilehound::referee
