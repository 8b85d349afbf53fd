// One family against another, problem by problem, each at its own fastest config.
#pragma once

#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "evolve/machine.hpp"
#include "evolve/records.hpp"

namespace tilehound::evolve {

constexpr size_t kConfigsKept = 2;  // In a Timing.

struct Testbed {
  referee::Referee& referee;
  const search::Host& host;
  Target target;
};

// Why a try earns nothing.
struct Refusal : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Whether a verdict on one config refuses the whole family. One that is unfit does not, nor one that the
// base's model had ruled out.
bool is_fatal(const Verdict& verdict, const Problem& problem, const gpu::Device& device,
              const Config& config);
std::string failure_text(const Verdict& verdict, const Problem& problem, const Config& config);

class TimedFamily {
 public:
  // An untrusted one throws Refusal at a fatal verdict. A trusted one does without that config.
  enum Trust { kTrusted, kUntrusted };

  struct Choice {
    Config config;
    jit::CubinPtr cubin;
    std::vector<std::string> settings;  // As in Timing.
  };

  TimedFamily(const Testbed& testbed, const Family& family, const std::vector<ProblemPtr>& problems,
              Trust trust);

  size_t problems() const { return states_.size(); }
  const Problem& problem(size_t index) const { return *states_[index].problem; }

  // Starts compiling the family's configs that are most like these.
  void enter(size_t problem, const std::vector<Config>& configs);

  // Checks the first problem's configs in a build whose barrier waits give up, so that a deadlock is named as
  // one, and does not hold the GPU until the referee's time limit.
  void check_with_deadlines();

  // The fastest of those entered. It is chosen once.
  const Choice& choose(size_t problem);
  bool has_chosen(size_t problem) const { return states_[problem].choice.has_value(); }

  const std::vector<std::string>& remarks() const { return remarks_; }

 private:
  struct Entry {
    Config config;
    search::PendingCubin cubin;
    search::PendingCubin with_deadlines;
    bool dropped = false;
  };
  struct ProblemState {
    ProblemPtr problem;
    std::vector<Entry> entries;
    std::optional<Choice> choice;
    std::string first_failure;
  };

  void drop(ProblemState& state, Entry& entry, const Verdict& verdict);
  std::vector<Entry*> fastest_first(ProblemState& state);

  const Testbed& testbed_;
  const Family& family_;
  Trust trust_;
  std::vector<ProblemState> states_;
  std::vector<std::string> remarks_;
};

// Times the three afresh and interleaved, and then has the referee judge the candidate. Throws Refusal.
Timing time_against(const Testbed& testbed, size_t problem, TimedFamily& candidate, TimedFamily& best,
                    TimedFamily& original);

}  // namespace tilehound::evolve
