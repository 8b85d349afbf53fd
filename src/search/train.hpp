// Improves a policy, from recorded measurements or from a referee's.
#pragma once

#include <functional>

#include "db/database.hpp"
#include "policy/estimate.hpp"
#include "referee/referee.hpp"
#include "search/reward.hpp"
#include "search/run.hpp"
#include "search/table.hpp"

namespace tilehound::search {

// Where training stands. Ten or so are reported, the first before it starts and the last at its end.
struct Milestone {
  int64_t steps = 0;  // Of the policy, in all its runs.
  size_t measurements = 0;
  Seconds elapsed{};
};

struct TrainOptions {
  Reward reward;
  int passes = 0;  // Over the problems; 0 for as many as are usual.
  std::optional<Seconds> budget;
  unsigned seed = 0;
  size_t members = 4;   // Of each ensemble, if the policy has no network yet.
  std::string command;  // Stored with each measurement.
  std::function<void(const Milestone&)> reached = [](const Milestone&) {};
};

// The sheets' own objectives count, not the reward's. Throws Cause::kBadInput if they offer no choice.
void train_on_table(policy::Policy& policy, const Table& table, const TrainOptions& options,
                    const Host& host);

// The policy draws configs, the referee times them, and the database keeps them. A problem that does not fit
// on the GPU is left out.
void train_online(policy::Policy& policy, const std::vector<sources::Entry>& entries,
                  const TrainOptions& options, referee::Referee& referee, db::Database& database,
                  const Host& host);

// Scores first guesses on a table, among the configs that it has.
class Validator {
 public:
  explicit Validator(const Table& table);

  size_t problems() const { return cases_.size(); }
  // The speed of the policy's first guess over the table's best, as a geometric mean. An empty policy gives
  // the cost model's.
  double first_guess(const policy::Policy& policy) const;

 private:
  struct Case {
    const Sheet* sheet;
    std::vector<Candidate> menu;
  };

  std::vector<Case> cases_;
};

// Of each sheet, among the configs that it has. They refer to the table.
std::vector<policy::Observation> observe_first_guesses(const policy::Policy& policy, const Table& table);

}  // namespace tilehound::search
