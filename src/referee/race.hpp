// The stopping rules: who gets how many samples. They know nothing of GPUs.
#pragma once

#include <cstddef>
#include <vector>

#include "ops/problem.hpp"

namespace tilehound::referee {

// Times a fixed list of contenders.
class Stopwatch {
 public:
  virtual ~Stopwatch() = default;

  virtual size_t contenders() const = 0;
  // Runs each contender once, untimed.
  virtual void rehearse() {}
  // Takes `rounds` more samples of each entrant, interleaved.
  virtual void sample(const std::vector<size_t>& entrants, int rounds) = 0;
  // All so far, in microseconds a call.
  virtual std::vector<double> samples(size_t contender) const = 0;
  // What the stopwatch takes off each sample for work of its own.
  virtual double deducted_us() const { return 0; }
  // The time that all samples have cost.
  virtual double spent_us() const = 0;
};

// How long a sample should be. A longer one is less disturbed by the launch of its graph.
struct SampleLength {
  int max_calls = 1;
  double us = 0;
};
constexpr SampleLength kShortSample{16, 150};
constexpr SampleLength kFullSample{32, 600};

// It depends on no contender, so all get the same.
int calls_per_sample(const Problem& problem, const Target& target, SampleLength length);

// No call can be faster than this on average over `calls`, by the datasheet.
double least_possible_us(const Problem& problem, const gpu::Device& device, int calls, bool warm = false);

// After a heat, the best `places` go on, if they are within `margin` of the leader.
struct Heat {
  int rounds = 1;
  double margin = 0;
  size_t places = 0;
};

// To sort many contenders roughly, and to find the best of a few.
std::vector<Heat> screening_heats(Mode mode);
std::vector<Heat> final_heats(Mode mode);

struct RaceTime {
  double us = 0;
  bool possible = true;
};

// One time for each contender. Those faster than `floor_us` are impossible, and knock nobody out. Clocks
// drift during a race, so one that drops out keeps its ratio to the leader rather than its time.
std::vector<RaceTime> race(Stopwatch& stopwatch, const std::vector<Heat>& heats, double floor_us);

struct Precision {
  int min_rounds = 0;
  int max_rounds = 0;
  double error = 0;      // Of a median, relative to it.
  double budget_us = 0;  // Once this is spent, only min_rounds are owed.
};

Precision comparison_precision(Mode mode);

// Samples all contenders equally often, until their medians are precise enough or the budget is spent.
void sample_evenly(Stopwatch& stopwatch, const Precision& precision);

}  // namespace tilehound::referee
