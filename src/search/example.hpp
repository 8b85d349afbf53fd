// One problem as a policy's training sees it: actions, the menus that they form, and their times.
#pragma once

#include <random>
#include <span>

#include "policy/features.hpp"
#include "search/table.hpp"

namespace tilehound::search {

struct Action {
  Config config;
  float log_predicted = 0;
  std::optional<double> us;  // Nothing until it is measured; 0 if it was refused.
};

// Actions among which the policy makes one choice, by their places in an example.
using Menu = std::vector<size_t>;

struct Example {
  // The actions of one family.
  struct Part {
    std::string family;
    std::vector<size_t> actions;
    policy::Features features;  // Until prepare_inputs().
    policy::Batch inputs;       // From then on.
  };

  std::vector<Action> actions;
  std::vector<Part> parts;
  std::vector<Menu> menus;
  double weight = 1;
};

// Leaves out configs that no cost model covers, and menus with fewer than two actions.
Example make_example(const Problem& problem, const Target& target,
                     const std::vector<std::vector<Config>>& menus);

// A search measures the neighbours only of configs that were fast, so that being a neighbour would pass for
// a merit. They are therefore compared only with their parent and with each other, in a menu of their own.
Example recorded_example(const Sheet& sheet);

// It has one action, so that only the time is learnt. Empty if the sheet lacks the stock kernel's.
Example stock_example(const Sheet& sheet);

// Gives the policy the networks and inputs that the examples need, and the examples their inputs. What the
// policy predicts does not change. `members` is for a policy that has no network yet.
void prepare_inputs(policy::Policy& policy, std::span<Example> examples, size_t members,
                    std::mt19937& random);

// Widens the ranges of the policy's inputs to those of a prepared example's measured actions.
void widen_ranges(policy::Policy& policy, const Example& example);

}  // namespace tilehound::search
