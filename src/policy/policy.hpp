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

using Weights = std::vector<float>;

// An ensemble: its members are trained apart, and it gives the mean of their outputs.
struct Network {
  std::vector<Input> inputs;
  std::vector<Weights> members;  // Each has weight_count(inputs.size()).
};

// How the times of first guesses differed from the policy's, on problems that it had not seen.
struct Accuracy {
  std::string gpu;
  std::string operation;
  std::string domain;
  int problems = 0;
  double bias = 1;    // The measured time over the policy's, at the median.
  double margin = 0;  // Nine in ten lay within a factor of 1 + margin of that.
  // The least and the most of each of those problems' fields, and of their times.
  std::map<std::string, std::pair<float, float>> ranges;
  // The measured speedup over the stock kernel, divided by the policy's: one in ten lay below the first, and
  // one above the second. 0 if too few were measured.
  std::pair<double, double> speedup_errors;
};

struct Policy {
  std::map<std::string, Network, std::less<>> networks;  // By family, or stock_network().
  int64_t steps = 0;                                     // Of training, in all.
  std::vector<Accuracy> accuracies;                      // Training clears them.

  // All networks have equally many. 0 without a network.
  size_t members() const { return networks.empty() ? 0 : networks.begin()->second.members.size(); }
};

std::string to_json(const Policy& policy);
std::string to_json(const std::vector<Accuracy>& accuracies);

// Throws Cause::kBadInput, naming `origin`.
Policy parse_policy(std::string_view json, std::string_view origin);
std::vector<Accuracy> parse_accuracies(std::string_view json);
Policy read_policy(const std::filesystem::path& path);

// Where `tilehound train` keeps its work: TILEHOUND_POLICY, or else a file in the cache folder.
std::filesystem::path default_path();

// The one at default_path(), or the shipped one if the user has trained none. Throws as read_policy does.
Policy default_policy();

}  // namespace tilehound::policy
