#include "policy/features.hpp"

#include <algorithm>
#include <unordered_map>

#include "base/format.hpp"
#include "ops/operation.hpp"

namespace tilehound::policy {
namespace {

// A knob with this few values may be a choice rather than a size, so each value gets an input of its own.
bool is_choice(const Knob& knob) { return knob.values.size() > 2 && knob.values.size() <= 6; }

std::vector<std::string> feature_names(const Profile& common, const Profile& profile, const Family& family) {
  std::vector<std::string> names{"predicted_us", "over_limit"};
  for (const Profile* each : {&common, &profile}) {
    for (const Profile::Trait& trait : each->traits) names.emplace_back(trait.name);
  }
  for (const Knob& knob : family.knobs) {
    names.push_back("knob " + knob.name);
    if (!is_choice(knob)) continue;
    for (const int value : knob.values) names.push_back(knob.name + "=" + std::to_string(value));
  }
  return names;
}

}  // namespace

std::string domain_of(const Problem& problem, const Target& target) {
  return formatted("{} on sm_{} for {}", problem.genre(), target.device.compute, to_string(target.objective));
}

std::string stock_network(const Problem& problem) { return formatted("stock {}", problem.operation().name); }

std::vector<NamedValue> field_values(const Problem& problem) {
  std::vector<NamedValue> found;
  for (const auto& [name, value] : problem.fields()) {
    if (const auto* size = std::get_if<int64_t>(&value)) {
      found.emplace_back(name, std::log2(1 + static_cast<float>(*size)));
    } else if (name != "op") {
      found.emplace_back(name + "=" + std::get<std::string>(value), 1);
    }
  }
  return found;
}

Describer::Describer(const Problem& problem, const Target& target)
    : problem_(problem), target_(target), limit_us_(limit_us(problem, target.device)) {
  const gpu::Device& device = target.device;
  common_.add_log("intensity", (problem.flops() + 1) / problem.bytes());
  common_.add_log("bytes_over_l2", problem.bytes() / static_cast<double>(device.l2_bytes + 1));
  common_.add_log("gpu_balance", device.sustained_flops / device.sustained_bandwidth);
  common_.add_log("gpu_sms", device.sms);
}

bool Describer::describe(const Config& config, Features& features) const {
  const Profile profile = problem_.profile(target_, config);
  if (profile.predicted_us <= 0) return false;
  if (features.names.empty()) {
    features.names = feature_names(common_, profile, *config.family);
    std::vector<NamedValue> shared = field_values(problem_);
    shared.emplace_back(domain_of(problem_, target_), 1);
    for (auto& [name, value] : shared) {
      if (std::ranges::count(features.names, name) > 0) continue;  // The profile has it.
      features.names.push_back(std::move(name));
      features.shared.push_back(value);
    }
    features.batch.width = features.names.size();
  }
  features.predicted_us.push_back(profile.predicted_us);

  std::vector<float>& values = features.batch.values;
  values.push_back(std::log2(static_cast<float>(profile.predicted_us)));
  values.push_back(std::log2(static_cast<float>(profile.predicted_us / limit_us_)));
  for (const Profile* each : {&common_, &profile}) {
    for (const Profile::Trait& trait : each->traits) values.push_back(trait.value);
  }
  for (size_t i = 0; i < config.values.size(); ++i) {
    const Knob& knob = config.family->knobs[i];
    values.push_back(std::log2(1 + std::abs(static_cast<float>(config.values[i]))));
    if (!is_choice(knob)) continue;
    for (const int value : knob.values) values.push_back(value == config.values[i] ? 1 : 0);
  }
  values.insert(values.end(), features.shared.begin(), features.shared.end());
  return true;
}

std::vector<int> places_in(const Network& network, std::span<const std::string> names) {
  std::unordered_map<std::string_view, int> known;
  for (int i = 0; i < std::ssize(network.inputs); ++i) known.emplace(network.inputs[i].name, i);
  return mapped(names, [&](const std::string& name) { return known.contains(name) ? known.at(name) : -1; });
}

Batch arrange(const Network& network, std::span<const int> places, const Batch& features) {
  const size_t width = network.inputs.size();
  Batch arranged{width, std::vector<float>(width * features.size())};
  for (size_t sample = 0; sample < features.size(); ++sample) {
    for (size_t i = 0; i < places.size(); ++i) {
      if (places[i] >= 0)
        arranged.values[sample * width + places[i]] = features.values[sample * features.width + i];
    }
  }
  return arranged;
}

void standardise(const Network& network, Batch& arranged) {
  for (size_t start = 0; start < arranged.values.size(); start += arranged.width) {
    for (size_t i = 0; i < arranged.width; ++i) {
      float& value = arranged.values[start + i];
      value = (value - network.inputs[i].centre) * network.inputs[i].scale;
    }
  }
}

}  // namespace tilehound::policy
