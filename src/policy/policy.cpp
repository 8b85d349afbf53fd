#include "policy/policy.hpp"

#include <cmath>
#include <nlohmann/json.hpp>

#include "base/error.hpp"
#include "base/files.hpp"
#include "policy/shipped.hpp"

namespace tilehound::policy {
namespace {

constexpr int kPolicyFormat = 1;
constexpr const char* kPolicyVariable = "TILEHOUND_POLICY";
// Far beyond what training gives, and small enough that no sum overflows.
constexpr float kLargestNumber = 1e6;

float sound_number(const nlohmann::json& value) {
  const auto number = value.get<double>();
  if (!(std::abs(number) <= kLargestNumber)) fail(Cause::kBadInput, "{} is too large", number);
  return static_cast<float>(number);
}

Network parse_network(const nlohmann::json& stored) {
  Network network;
  for (const auto& input : stored.at("inputs")) {
    network.inputs.push_back({input.at(0), sound_number(input.at(1)), sound_number(input.at(2)),
                              sound_number(input.at(3)), sound_number(input.at(4))});
  }
  network.members.push_back(mapped(stored.at("weights"), sound_number));
  // Apart from the first, so that a reader of single networks finds one.
  if (const auto others = stored.find("other_members"); others != stored.end()) {
    for (const auto& member : *others) network.members.push_back(mapped(member, sound_number));
  }
  for (const Weights& member : network.members) {
    if (member.size() == weight_count(network.inputs.size())) continue;
    fail(Cause::kBadInput, "a network of {} inputs has {} weights; expected {}", network.inputs.size(),
         member.size(), weight_count(network.inputs.size()));
  }
  return network;
}

Accuracy parse_accuracy(const nlohmann::json& stored) {
  Accuracy accuracy{
      stored.at("gpu"),      stored.at("operation"),          stored.at("domain"),
      stored.at("problems"), sound_number(stored.at("bias")), sound_number(stored.at("margin"))};
  if (accuracy.bias <= 0 || accuracy.margin < 0)
    fail(Cause::kBadInput, "a bias is {} and its margin {}", accuracy.bias, accuracy.margin);
  for (const auto& [name, range] : stored.at("ranges").items())
    accuracy.ranges[name] = {sound_number(range.at(0)), sound_number(range.at(1))};
  if (const auto errors = stored.find("speedup_errors"); errors != stored.end())
    accuracy.speedup_errors = {sound_number(errors->at(0)), sound_number(errors->at(1))};
  return accuracy;
}

std::string json_text(const std::string& text) { return nlohmann::json(text).dump(); }

std::string network_json(const Network& network) {
  const auto input = [](const Input& each) {
    return formatted("[{}, {}, {}, {}, {}]", json_text(each.name), each.centre, each.scale, each.low,
                     each.high);
  };
  const auto weights = [](const Weights& member) {
    return formatted("[{}]", join(member, ",", [](float each) { return formatted("{:.5g}", each); }));
  };
  return formatted("{{\"inputs\": [\n  {}],\n \"weights\": {},\n \"other_members\": [{}]}}",
                   join(network.inputs, ",\n  ", input), weights(network.members.at(0)),
                   join(std::span(network.members).subspan(1), ",\n", weights));
}

std::string accuracy_json(const Accuracy& accuracy) {
  const auto range = [](const auto& each) {
    return formatted("{}: [{:.3f}, {:.3f}]", json_text(each.first), each.second.first, each.second.second);
  };
  return formatted(
      "\n{{\"gpu\": {}, \"operation\": {}, \"domain\": {}, \"problems\": {}, \"bias\": {:.4g}, "
      "\"margin\": {:.4g}, \"speedup_errors\": [{:.4g}, {:.4g}],\n \"ranges\": {{{}}}}}",
      json_text(accuracy.gpu), json_text(accuracy.operation), json_text(accuracy.domain), accuracy.problems,
      accuracy.bias, accuracy.margin, accuracy.speedup_errors.first, accuracy.speedup_errors.second,
      join(accuracy.ranges, ", ", range));
}

}  // namespace

std::string to_json(const std::vector<Accuracy>& accuracies) {
  return formatted("[{}]\n", join(accuracies, ",", accuracy_json));
}

std::string to_json(const Policy& policy) {
  std::vector<std::string> networks;
  for (const auto& [family, network] : policy.networks)
    networks.push_back(formatted("\n{}: {}", json_text(family), network_json(network)));
  return formatted("{{\"format\": {}, \"steps\": {}, \"networks\": {{{}}},\n\"accuracies\": {}}}\n",
                   kPolicyFormat, policy.steps, join(networks, ","), to_json(policy.accuracies));
}

std::vector<Accuracy> parse_accuracies(std::string_view json) {
  return mapped(nlohmann::json::parse(json), parse_accuracy);
}

Policy parse_policy(std::string_view json, std::string_view origin) {
  try {
    const auto stored = nlohmann::json::parse(json);
    if (const int format = stored.at("format"); format != kPolicyFormat) {
      fail(Cause::kBadInput, "its format is {}, and this tilehound reads {}", format, kPolicyFormat);
    }
    Policy policy{.steps = stored.at("steps").get<uint32_t>()};
    for (const auto& [family, network] : stored.at("networks").items()) {
      Network parsed = parse_network(network);
      if (policy.members() > 0 && parsed.members.size() != policy.members())
        fail(Cause::kBadInput, "its networks have {} members and {}", policy.members(),
             parsed.members.size());
      policy.networks.emplace(family, std::move(parsed));
    }
    if (stored.contains("accuracies")) policy.accuracies = mapped(stored.at("accuracies"), parse_accuracy);
    return policy;
  } catch (const std::exception& error) {
    fail(Cause::kBadInput, "{} is not a policy that `tilehound train` wrote ({}); name another, or remove it",
         origin, error.what());
  }
}

Policy read_policy(const std::filesystem::path& path) { return parse_policy(read_file(path), path.string()); }

std::filesystem::path default_path() {
  const std::string named = environment(kPolicyVariable);
  return named.empty() ? cache_folder() / "policy.json" : std::filesystem::path(named);
}

Policy default_policy() {
  const std::filesystem::path path = default_path();
  std::error_code error;
  if (environment(kPolicyVariable).empty() && !std::filesystem::exists(path, error)) return shipped_policy();
  return read_policy(path);
}

}  // namespace tilehound::policy
