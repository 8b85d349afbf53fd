// How fast a run is going: how long the rest will take, and how wide a search the budget leaves room for.
#pragma once

#include <chrono>
#include <optional>
#include <vector>

namespace tilehound::search {

using Seconds = std::chrono::duration<double>;

// Work is counted in steps. Screening a candidate is one, and a problem's cost scales its steps.
class Pace {
 public:
  // What judging a problem costs, in steps.
  static constexpr int kJudgingSteps = 16;
  // A narrower search would save little, since judging is then most of the work.
  static constexpr int kNarrowest = 4;

  // `gains` is empty, or has what each problem stands to gain.
  Pace(const std::vector<double>& costs, int candidates, std::optional<Seconds> budget,
       const std::vector<double>& gains = {});

  void advance(size_t problem, size_t steps);
  void finish(size_t problem);
  size_t finished() const { return finished_; }

  // The candidates that an unfinished problem can have, if all are to be done within the budget.
  int width(Seconds elapsed, size_t problem = 0) const;
  // Nothing until some work has been done.
  std::optional<Seconds> time_left(Seconds elapsed) const;

 private:
  struct Share {
    double cost = 0;
    double spent = 0;
    double claim = 0;  // Its part of the screening that the budget allows, against the others'.
  };

  std::vector<Share> shares_;
  Share unfinished_;  // Their sum over unfinished problems.
  double spent_ = 0;
  size_t finished_ = 0;
  int candidates_;
  std::optional<Seconds> budget_;
};

}  // namespace tilehound::search
