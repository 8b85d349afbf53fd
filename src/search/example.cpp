#include "search/example.hpp"

#include <algorithm>
#include <cmath>
#include <map>

#include "policy/network.hpp"

namespace tilehound::search {
namespace {

// As deep as a wide search goes.
constexpr size_t kDeepestBlindRank = 200;
// Keeps a rare value from becoming a huge input.
constexpr double kLeastSpread = 0.3;

bool differ_in_one_knob(const Config& left, const Config& right) {
  if (left.family != right.family) return false;
  int differences = 0;
  for (size_t i = 0; i < left.values.size(); ++i) differences += left.values[i] != right.values[i] ? 1 : 0;
  return differences == 1;
}

// The fastest of the `earlier` that could have led a search to `config`.
const Timing* parent_of(const Config& config, std::span<const Timing> earlier) {
  const Timing* parent = nullptr;
  for (const Timing& timing : earlier) {
    if (timing.us == 0 || !differ_in_one_knob(timing.config, config)) continue;
    if (parent == nullptr || timing.us < parent->us) parent = &timing;
  }
  return parent;
}

struct Moments {
  double sum = 0;
  double squares = 0;
};

// Inputs for every feature of the family's parts, centred and scaled by their values there.
policy::Network new_network(std::string_view family, std::span<const Example> examples, size_t members,
                            std::mt19937& random) {
  std::map<std::string, Moments> moments;
  double samples = 0;
  for (const Example& example : examples) {
    const auto part = std::ranges::find(example.parts, family, &Example::Part::family);
    if (part == example.parts.end()) continue;
    const policy::Batch& batch = part->features.batch;
    samples += static_cast<double>(batch.size());
    for (size_t i = 0; i < batch.width; ++i) {
      Moments& each = moments[part->features.names[i]];
      for (size_t at = i; at < batch.values.size(); at += batch.width) {
        each.sum += batch.values[at];
        each.squares += double{batch.values[at]} * batch.values[at];
      }
    }
  }
  policy::Network network;
  while (network.members.size() < members)
    network.members.push_back(policy::initial_weights(moments.size(), random));
  for (const auto& [name, each] : moments) {
    const double mean = each.sum / samples;
    const double spread =
        std::sqrt(std::max(each.squares / samples - mean * mean, kLeastSpread * kLeastSpread));
    network.inputs.push_back({name, static_cast<float>(mean), static_cast<float>(1 / spread)});
  }
  return network;
}

// A new input has no weight yet, and no centre, so that it is 0 in the examples that lack it.
std::vector<int> places_with_new_inputs(policy::Network& network, std::span<const std::string> names) {
  std::vector<int> places = policy::places_in(network, names);
  for (size_t i = 0; i < places.size(); ++i) {
    if (places[i] >= 0) continue;
    places[i] = static_cast<int>(network.inputs.size());
    network.inputs.push_back({.name = names[i], .low = 0, .high = 0});
  }
  for (policy::Weights& member : network.members) member.resize(policy::weight_count(network.inputs.size()));
  return places;
}

}  // namespace

Example make_example(const Problem& problem, const Target& target,
                     const std::vector<std::vector<Config>>& menus) {
  const policy::Describer describer(problem, target);
  Example example;
  const auto place_of = [&](const Config& config) -> std::optional<size_t> {
    const auto known = std::ranges::find(example.actions, config, &Action::config);
    if (known != example.actions.end()) return known - example.actions.begin();
    auto part = std::ranges::find(example.parts, config.family->name, &Example::Part::family);
    if (part == example.parts.end()) part = example.parts.insert(part, {.family = config.family->name});
    if (!describer.describe(config, part->features)) return std::nullopt;
    part->actions.push_back(example.actions.size());
    example.actions.push_back({config, static_cast<float>(std::log(part->features.predicted_us.back()))});
    return part->actions.back();
  };

  for (const std::vector<Config>& configs : menus) {
    Menu menu;
    for (const Config& config : configs) {
      if (const std::optional<size_t> place = place_of(config)) menu.push_back(*place);
    }
    if (menu.size() > 1) example.menus.push_back(std::move(menu));
  }
  std::erase_if(example.parts, [](const Example::Part& part) { return part.actions.empty(); });
  return example;
}

Example recorded_example(const Sheet& sheet) {
  if (sheet.best_us() == 0) return {};
  const bool lacks_origins = std::ranges::count(sheet.timings, Origin::kUnknown, &Timing::origin) > 0;
  const std::vector<Candidate> ranked =
      lacks_origins ? sheet.problem->rank(sheet.target, kDeepestBlindRank) : std::vector<Candidate>{};
  std::vector<std::vector<Config>> menus(1);
  for (size_t i = 0; i < sheet.timings.size(); ++i) {
    const Timing& timing = sheet.timings[i];
    const Timing* parent = parent_of(timing.config, std::span(sheet.timings).first(i));
    const bool blind =
        timing.origin == Origin::kUnknown
            ? parent == nullptr || std::ranges::count(ranked, timing.config, &Candidate::config) > 0
            : timing.origin != Origin::kNeighbour;
    if (blind) {
      menus[0].push_back(timing.config);
    } else if (parent != nullptr) {
      const auto is_parents = [&](const std::vector<Config>& menu) { return menu[0] == parent->config; };
      auto menu = std::find_if(menus.begin() + 1, menus.end(), is_parents);
      if (menu == menus.end()) menu = menus.insert(menu, {parent->config});
      menu->push_back(timing.config);
    }
  }
  Example example = make_example(*sheet.problem, sheet.target, menus);
  for (Action& action : example.actions) action.us = sheet.find(action.config)->us;
  return example;
}

Example stock_example(const Sheet& sheet) {
  if (sheet.stock_us == 0) return {};
  const Problem& problem = *sheet.problem;
  Example example = make_example(problem, sheet.target, {{problem.rank(sheet.target, 1).at(0).config}});
  if (example.actions.empty()) return {};
  example.parts[0].family = policy::stock_network(problem);
  example.actions[0].us = sheet.stock_us;
  example.menus = {{0}};
  return example;
}

void prepare_inputs(policy::Policy& policy, std::span<Example> examples, size_t members,
                    std::mt19937& random) {
  if (policy.members() > 0) members = policy.members();
  for (const Example& example : examples) {
    for (const Example::Part& part : example.parts) {
      if (!policy.networks.contains(part.family)) {
        policy.networks[part.family] = new_network(part.family, examples, members, random);
      }
    }
  }
  for (Example& example : examples) {
    for (Example::Part& part : example.parts) {
      policy::Network& network = policy.networks.at(part.family);
      const std::vector<int> places = places_with_new_inputs(network, part.features.names);
      part.inputs = policy::arrange(network, places, part.features.batch);
      policy::standardise(network, part.inputs);
      part.features = {};
    }
  }
}

void widen_ranges(policy::Policy& policy, const Example& example) {
  for (const Example::Part& part : example.parts) {
    std::vector<policy::Input>& inputs = policy.networks.at(part.family).inputs;
    for (size_t sample = 0; sample < part.actions.size(); ++sample) {
      if (!example.actions[part.actions[sample]].us) continue;
      for (size_t i = 0; i < part.inputs.width; ++i) {
        policy::Input& input = inputs[i];
        const float value = part.inputs.values[sample * part.inputs.width + i] / input.scale + input.centre;
        const bool first = input.low > input.high;
        input.low = first ? value : std::min(input.low, value);
        input.high = first ? value : std::max(input.high, value);
      }
    }
  }
}

}  // namespace tilehound::search
