#include "search/grpo.hpp"

#include <algorithm>
#include <cmath>

#include "base/format.hpp"

namespace tilehound::search {
namespace {

constexpr double kClip = 0.2;
constexpr int kStepsOnEpisodes = 2;
// Rewards that differ by less than this are mostly noise, and must not be scaled up to a unit advantage.
constexpr double kNoise = 0.01;
// A refused action counts as this many times the example's best time, and no other as more.
constexpr double kWorstSlowdown = 3;
constexpr double kScaleWeight = 0.1;
constexpr double kScaleTolerance = 0.05;
constexpr double kDecay = 0.1;
constexpr double kWarmUpSteps = 20;

// The policy's times for an example, with what it takes to differentiate them.
struct Prediction {
  std::vector<policy::Activations> parts;
  std::vector<double> log_us;
};

Prediction predict_example(const policy::Policy& policy, size_t member, const Example& example) {
  Prediction found{.log_us = std::vector<double>(example.actions.size())};
  for (const Example::Part& part : example.parts) {
    found.parts.push_back(policy::forward(policy.networks.at(part.family).members.at(member), part.inputs));
    for (size_t i = 0; i < part.actions.size(); ++i) {
      const size_t action = part.actions[i];
      found.log_us[action] = double{example.actions[action].log_predicted} + found.parts.back().outputs[i];
    }
  }
  return found;
}

std::vector<double> log_probabilities(const std::vector<double>& log_us, const Menu& menu) {
  std::vector<double> logits = mapped(menu, [&](size_t action) { return -log_us[action] / kTemperature; });
  const double highest = std::ranges::max(logits);
  double sum = 0;
  for (const double logit : logits) sum += std::exp(logit - highest);
  const double total = highest + std::log(sum);
  for (double& logit : logits) logit -= total;
  return logits;
}

// Adds its derivatives by the actions' log times to `slopes`.
double surrogate(const Group& group, const std::vector<double>& log_us, std::vector<double>& slopes) {
  const std::vector<double> now = log_probabilities(log_us, group.menu);
  const double share = 1 / static_cast<double>(group.draws.size());
  double total = 0;
  double pull = 0;
  for (const auto& [choice, before, advantage] : group.draws) {
    const double ratio = std::exp(now[choice] - before);
    const double clipped = std::clamp(ratio, 1 - kClip, 1 + kClip);
    total -= share * std::min(ratio * advantage, clipped * advantage);
    if (ratio * advantage > clipped * advantage) continue;
    slopes[group.menu[choice]] += share * ratio * advantage;
    pull += share * ratio * advantage;
  }
  for (size_t i = 0; i < now.size(); ++i) slopes[group.menu[i]] -= pull * std::exp(now[i]);
  return kTemperature * total;
}

// A softmax ignores what all its times share. This pins that to the measurements, so that the times can be
// set against those of a family without a network.
double scale_loss(const Example& example, const Group& group, const std::vector<double>& log_us,
                  std::vector<double>& slopes) {
  std::vector<size_t> timed;
  double error = 0;
  for (const Draw& draw : group.draws) {
    const size_t action = group.menu[draw.choice];
    if (const double us = example.actions[action].us.value(); us > 0) {
      timed.push_back(action);
      error += log_us[action] - std::log(us);
    }
  }
  if (timed.empty()) return 0;
  const auto count = static_cast<double>(timed.size());
  const double robust = std::hypot(error / count, kScaleTolerance);
  for (const size_t action : timed) slopes[action] += kScaleWeight * error / count / robust / count;
  return kScaleWeight * robust;
}

}  // namespace

Episode rollout(const policy::Policy& policy, size_t member, const Example& example, int size,
                std::mt19937& random) {
  const std::vector<double> log_us = predict_example(policy, member, example).log_us;
  Episode episode{&example};
  for (const Menu& menu : example.menus) {
    const std::vector<double> logs = log_probabilities(log_us, menu);
    const std::vector<double> chances = mapped(logs, [](double each) { return std::exp(each); });
    std::discrete_distribution<size_t> choose(chances.begin(), chances.end());
    Group& group = episode.groups.emplace_back(Group{menu});
    for (int i = 0; i < size; ++i) {
      const size_t choice = choose(random);
      group.draws.push_back({choice, logs[choice]});
    }
  }
  return episode;
}

// The reward is minus the logarithm of the time, plus a bonus for being unlikely. With that bonus the best
// policy does not stake all on one action: it is the one whose times are right, for its second choice too.
void score(Episode& episode) {
  const std::vector<Action>& actions = episode.example->actions;
  double worst = 1e12;
  for (const Action& action : actions) {
    if (action.us > 0) worst = std::min(worst, kWorstSlowdown * *action.us);
  }
  for (Group& group : episode.groups) {
    const auto count = static_cast<double>(group.draws.size());
    double mean = 0;
    for (Draw& draw : group.draws) {
      const double us = actions[group.menu[draw.choice]].us.value();
      draw.advantage = -std::log(us > 0 ? std::min(us, worst) : worst) - kTemperature * draw.log_probability;
      mean += draw.advantage / count;
    }
    double variance = 0;
    for (const Draw& draw : group.draws)
      variance += (draw.advantage - mean) * (draw.advantage - mean) / count;
    for (Draw& draw : group.draws) draw.advantage = (draw.advantage - mean) / (std::sqrt(variance) + kNoise);
  }
}

double loss(const policy::Policy& policy, size_t member, std::span<const Episode> episodes,
            Gradient* gradient) {
  const double share = 1 / static_cast<double>(episodes.size());
  double total = 0;
  for (const auto& [example, groups] : episodes) {
    const Prediction prediction = predict_example(policy, member, *example);
    std::vector<double> slopes(example->actions.size());
    for (const Group& group : groups) {
      total += share * surrogate(group, prediction.log_us, slopes);
      total += share * scale_loss(*example, group, prediction.log_us, slopes);
    }
    for (size_t i = 0; gradient != nullptr && i < example->parts.size(); ++i) {
      const Example::Part& part = example->parts[i];
      const policy::Weights& weights = policy.networks.at(part.family).members.at(member);
      const auto own =
          mapped(part.actions, [&](size_t each) { return static_cast<float>(share * slopes[each]); });
      std::vector<float>& sums = (*gradient)[part.family];
      sums.resize(weights.size());
      policy::backward(weights, part.inputs, prediction.parts[i], own, sums);
    }
  }
  return total;
}

void Optimiser::update(policy::Policy& policy, std::span<const Episode> episodes, double rate) {
  if (episodes.empty()) return;
  for (int step = 0; step < kStepsOnEpisodes; ++step) {
    Gradient gradient;
    loss(policy, member_, episodes, &gradient);
    for (const auto& [family, sums] : gradient) {
      descend(policy.networks.at(family).members.at(member_), sums, states_[family], rate);
    }
  }
}

void Optimiser::descend(std::vector<float>& weights, const std::vector<float>& gradient, State& state,
                        double rate) {
  constexpr float kMeanMemory = 0.9F;
  constexpr float kSquaresMemory = 0.99F;
  constexpr float kLeastScale = 1e-6F;
  state.mean.resize(weights.size());
  state.squares.resize(weights.size());
  ++state.steps;
  // Adam's first steps are as long as they can be, which would shake a policy that is trained already.
  rate *= std::min(1.0, state.steps / kWarmUpSteps);
  const auto length = static_cast<float>(rate * std::sqrt(1 - std::pow(kSquaresMemory, state.steps)) /
                                         (1 - std::pow(kMeanMemory, state.steps)));
  const auto kept = static_cast<float>(1 - rate * kDecay);
  for (size_t i = 0; i < weights.size(); ++i) {
    // The tiny term keeps a silent input's moments from becoming denormal, which is very slow.
    const float slope = gradient[i] + 1e-15F;
    state.mean[i] = kMeanMemory * state.mean[i] + (1 - kMeanMemory) * slope;
    state.squares[i] = kSquaresMemory * state.squares[i] + (1 - kSquaresMemory) * slope * slope;
    weights[i] = kept * weights[i] - length * state.mean[i] / (std::sqrt(state.squares[i]) + kLeastScale);
  }
}

}  // namespace tilehound::search
