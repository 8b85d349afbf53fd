// The policy: for each family, a network that corrects the logarithm of the cost model's time. A softmax over
// the corrected times gives each candidate its probability.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "policy/network.hpp"

namespace tilehound::policy {

// Inputs go by name, so that weights outlive a change of knobs. One that a candidate lacks is 0.
struct Input {
  std::string name;
  float centre = 0;  // The network sees (value - centre) * scale.
  float scale = 1;
  float low = 1;  // The range over the measurements that it has learnt from; empty until there are any.
  float high = -1;
};

struct Network {
  std::vector<Input> inputs;
  std::vector<float> weights;  // weight_count(inputs.size())
};

struct Policy {
  std::map<std::string, Network, std::less<>> networks;  // By family.
  int64_t steps = 0;                                     // Of training, in all.
};

std::string to_json(const Policy& policy);

// Throws Cause::kBadInput, naming `origin`.
Policy parse_policy(std::string_view json, std::string_view origin);
Policy read_policy(const std::filesystem::path& path);

// Where `tilehound train` keeps its work: TILEHOUND_POLICY, or else a file in the cache folder.
std::filesystem::path default_path();

// The one at default_path(), or the shipped one if the user has trained none. Throws as read_policy does.
Policy default_policy();

}  // namespace tilehound::policy
