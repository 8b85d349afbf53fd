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
  network.weights = mapped(stored.at("weights"), sound_number);
  if (network.weights.size() != weight_count(network.inputs.size())) {
    fail(Cause::kBadInput, "a network of {} inputs has {} weights; expected {}", network.inputs.size(),
         network.weights.size(), weight_count(network.inputs.size()));
  }
  return network;
}

std::string network_json(const Network& network) {
  const auto input = [](const Input& each) {
    return formatted("[{}, {}, {}, {}, {}]", nlohmann::json(each.name).dump(), each.centre, each.scale,
                     each.low, each.high);
  };
  const auto weight = [](float each) { return formatted("{:.5g}", each); };
  return formatted("{{\"inputs\": [\n  {}],\n \"weights\": [{}]}}", join(network.inputs, ",\n  ", input),
                   join(network.weights, ",", weight));
}

}  // namespace

std::string to_json(const Policy& policy) {
  std::vector<std::string> networks;
  for (const auto& [family, network] : policy.networks) {
    networks.push_back(formatted("\n{}: {}", nlohmann::json(family).dump(), network_json(network)));
  }
  return formatted("{{\"format\": {}, \"steps\": {}, \"networks\": {{{}}}}}\n", kPolicyFormat, policy.steps,
                   join(networks, ","));
}

Policy parse_policy(std::string_view json, std::string_view origin) {
  try {
    const auto stored = nlohmann::json::parse(json);
    if (const int format = stored.at("format"); format != kPolicyFormat) {
      fail(Cause::kBadInput, "its format is {}, and this tilehound reads {}", format, kPolicyFormat);
    }
    Policy policy{.steps = stored.at("steps").get<uint32_t>()};
    for (const auto& [family, network] : stored.at("networks").items()) {
      policy.networks.emplace(family, parse_network(network));
    }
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
