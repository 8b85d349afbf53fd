// Group-relative policy optimisation. The policy draws a group of actions from a menu, and each one's reward
// is set against its group's, which takes the place of a critic.
#pragma once

#include "search/example.hpp"

namespace tilehound::search {

// An action that the policy takes to be this much slower than another, in the logarithm, is e times rarer.
constexpr double kTemperature = 0.08;

struct Draw {
  size_t choice = 0;           // A place in the menu.
  double log_probability = 0;  // Under the policy that drew it.
  double advantage = 0;
};

struct Group {
  Menu menu;
  std::vector<Draw> draws;
};

struct Episode {
  const Example* example = nullptr;
  std::vector<Group> groups;
};

// A group of `size` from each menu of a prepared example, with replacement, by one member of the policy.
Episode rollout(const policy::Policy& policy, size_t member, const Example& example, int size,
                std::mt19937& random);

// Sets the advantages, once the example has the times of the actions that were drawn.
void score(Episode& episode);

// By family, and shaped as the weights.
using Gradient = std::map<std::string, std::vector<float>>;

// The clipped surrogate, and a small term that keeps the policy's times in µs. Adds to `gradient`, if it is
// not null.
double loss(const policy::Policy& policy, size_t member, std::span<const Episode> episodes,
            Gradient* gradient);

// Adam, with decoupled weight decay. It touches only one member, so the members can learn side by side.
class Optimiser {
 public:
  explicit Optimiser(size_t member) : member_(member) {}

  size_t member() const { return member_; }

  // A few steps on the same episodes, which is what the clipped ratio is for.
  void update(policy::Policy& policy, std::span<const Episode> episodes, double rate);

 private:
  struct State {
    std::vector<float> mean;
    std::vector<float> squares;
    int steps = 0;
  };

  static void descend(std::vector<float>& weights, const std::vector<float>& gradient, State& state,
                      double rate);

  size_t member_;
  std::map<std::string, State> states_;
};

}  // namespace tilehound::search
