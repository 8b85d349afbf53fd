#include "evolve/supervisor.hpp"

#include <algorithm>
#include <array>

#include "base/format.hpp"
#include "base/hash.hpp"

namespace tilehound::evolve {
namespace {

constexpr int kMostRepeats = 4;
constexpr int kMostFailedCalls = 6;
constexpr int kMostCallsWithoutTry = 60;
constexpr int kMostRefusals = 3;
constexpr int kMostTriesWithoutGain = 6;

constexpr std::array kDirections = {
    "Make the smallest change that could gain anything, in one place.",
    "Look at the path from the launch to the first load, and from the last product to the exit.",
    "Look at the main loop's machine code for waits and instructions that need not be there.",
    "Take the problem that is furthest behind its baseline, and find the unit that limits it.",
    "Look at how work is divided among the SMs, and at the order in which memory is read.",
    "Combine earlier tries that each gained on some problems, or choose between them with a knob."};

}  // namespace

void Supervisor::saw_call(const ToolCall& call, const Answer& answer) {
  ++calls_;
  failures_in_a_row_ = answer.failed ? failures_in_a_row_ + 1 : 0;
  ++repeats_[call.name + ' ' + content_hash(json_text(call.arguments) + answer.text)];
}

std::optional<std::string> Supervisor::trouble(const Workspace& workspace) const {
  int refusals = 0;
  int without_gain = 0;
  for (size_t id = first_try_; id < workspace.tries().size(); ++id) {
    const Try& tried = workspace.tries()[id];
    refusals = tried.score && !tried.score->refusal.empty() ? refusals + 1 : 0;
    without_gain = tried.version ? 0 : without_gain + (tried.score ? 1 : 0);
  }
  if (refusals >= kMostRefusals) return formatted("The last {} tries were all refused.", refusals);
  if (without_gain >= kMostTriesWithoutGain)
    return formatted("The last {} tries gained nothing.", without_gain);
  for (const auto& [call, count] : repeats_) {
    if (count >= kMostRepeats)
      return formatted("You called {} {} times with the same result.", split(call, ' ')[0], count);
  }
  if (failures_in_a_row_ >= kMostFailedCalls)
    return formatted("Your last {} steps all failed.", failures_in_a_row_);
  if (calls_ >= kMostCallsWithoutTry) return formatted("You made {} calls and scored nothing.", calls_);
  return std::nullopt;
}

std::optional<std::string> Supervisor::intervene(const Workspace& workspace) {
  const auto forget_calls = [&] {
    tries_seen_ = workspace.tries().size();
    calls_ = failures_in_a_row_ = 0;
    repeats_.clear();
  };
  if (workspace.tries().size() > std::max(tries_seen_, first_try_)) forget_calls();
  const std::optional<std::string> noticed = trouble(workspace);
  if (!noticed) return std::nullopt;
  forget_calls();
  first_try_ = tries_seen_;
  return formatted("{} Leave that approach. {}", *noticed,
                   kDirections[interventions_++ % kDirections.size()]);
}

}  // namespace tilehound::evolve
