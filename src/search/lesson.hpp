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

// Actions among which the policy makes one choice, by their places in a lesson.
using Menu = std::vector<size_t>;

struct Lesson {
  // The actions of one family.
  struct Part {
    std::string family;
    std::vector<size_t> actions;
    policy::Features features;  // Until enrol().
    policy::Batch inputs;       // From then on.
  };

  std::vector<Action> actions;
  std::vector<Part> parts;
  std::vector<Menu> menus;
  double weight = 1;
};

// Leaves out configs that no cost model covers, and menus with fewer than two actions.
Lesson make_lesson(const Problem& problem, const Target& target,
                   const std::vector<std::vector<Config>>& menus);

// A search measures the neighbours only of configs that were fast, so that being a neighbour would pass for
// a merit. They are therefore compared only with their parent and with each other, in a menu of their own.
Lesson recorded_lesson(const Sheet& sheet);

// Gives the policy the networks and inputs that the lessons need, and the lessons their inputs. What the
// policy predicts does not change.
void enrol(policy::Policy& policy, std::span<Lesson> lessons, std::mt19937& random);

// Widens the ranges of the policy's inputs to those of an enrolled lesson's measured actions.
void widen_ranges(policy::Policy& policy, const Lesson& lesson);

}  // namespace tilehound::search
