#include "evolve/held_out.hpp"

#include <algorithm>

#include "base/error.hpp"

namespace tilehound::evolve {
namespace {

// Every try compiles and times several kernels for each scored problem, and adoption tunes each held-out one.
constexpr size_t kLeastScoredOfMany = 4;
constexpr size_t kMostScoredOfMany = 8;
constexpr size_t kMostProblems = 64;

bool is_in_task(const Task& task, const std::string& problem) {
  return std::ranges::count(task.problems, problem) + std::ranges::count(task.held_out, problem) > 0;
}

// Empty if the operation takes no such count.
std::string text_with_tokens(const Problem& problem, int64_t tokens) try {
  return parse_problem(problem.with_tokens(tokens)->text())->text();
} catch (const Error&) {
  return "";
}

// Ever further from the scored counts, on both sides, in steps of about an eighth that keep their alignment.
// Where an operation takes too few of those, in steps of 1.
void hold_out_other_token_counts(const std::vector<ProblemPtr>& problems, Task& task) {
  constexpr size_t kMostSteps = kMostProblems * kMostProblems;
  for (size_t turn = 0; task.held_out.size() < kLeastHeldOut; ++turn) {
    if (turn == 2 * kMostSteps)
      fail(Cause::kBadInput,
           "these problems have too few other sizes to hold out; name some with --held-out");
    const size_t i = turn % kMostSteps;
    const Problem& problem = *problems[i % problems.size()];
    const auto lap = static_cast<int64_t>(i / problems.size());
    const int64_t eighth =
        problem.tokens() < 64 ? std::max<int64_t>(problem.tokens() / 8, 1) : problem.tokens() / 64 * 8;
    const int64_t step = turn < kMostSteps ? eighth : 1;
    const int64_t tokens = problem.tokens() + (lap / 2 + 1) * (lap % 2 == 0 ? -step : step);
    const std::string other = tokens < 1 ? "" : text_with_tokens(problem, tokens);
    if (!other.empty() && !is_in_task(task, other)) task.held_out.push_back(other);
  }
}

}  // namespace

void divide_problems(const std::vector<ProblemPtr>& problems, const std::vector<ProblemPtr>& held_out,
                     Task& task) {
  if (problems.empty()) fail(Cause::kBadInput, "the sources hold no problem that tilehound can run");
  const size_t count = problems.size();
  const bool splits = held_out.empty() && count >= kLeastHeldOut + kLeastScoredOfMany;
  const size_t scored = splits ? std::min(kMostScoredOfMany, count - kLeastHeldOut) : count;
  for (size_t i = 0; i < count; ++i) {
    const bool is_scored = (i * scored) % count < scored;  // Evenly spread.
    (is_scored ? task.problems : task.held_out).push_back(problems[i]->text());
  }
  for (const ProblemPtr& problem : held_out) {
    if (is_in_task(task, problem->text()))
      fail(Cause::kBadInput, "{} is both scored and held out", problem->label());
    task.held_out.push_back(problem->text());
  }
  if (task.held_out.empty()) hold_out_other_token_counts(problems, task);

  if (task.held_out.size() < kLeastHeldOut) {
    fail(Cause::kBadInput, "--held-out has {} problems; expected at least {}", task.held_out.size(),
         kLeastHeldOut);
  }
  if (std::max(task.problems.size(), task.held_out.size()) > kMostProblems) {
    fail(Cause::kBadInput, "{} problems are scored and {} held out; expected at most {} of each",
         task.problems.size(), task.held_out.size(), kMostProblems);
  }
}

}  // namespace tilehound::evolve
