// From configs to a network's inputs. All come from a family's knobs and from Problem, so that a new knob,
// family or operation needs nothing here.
#pragma once

#include <span>

#include "ops/problem.hpp"
#include "policy/policy.hpp"

namespace tilehound::policy {

// A policy speaks only for domains that it was trained in: "16-to-16-bit on sm_90 for mixed".
std::string domain_of(const Problem& problem, const Target& target);

// The name of the network for the stock kernel, which a program gets without tilehound. It corrects the time
// of the cost model's best config.
std::string stock_network(const Problem& problem);

// A size is the logarithm of one more than it. A word is 1, under a name such as "layout=tn".
using NamedValue = std::pair<std::string, float>;
std::vector<NamedValue> field_values(const Problem& problem);

// Those of configs of one family, on one problem.
struct Features {
  std::vector<std::string> names;
  std::vector<float> shared;  // The last values of every sample: the problem's fields, and its domain.
  Batch batch;                // A value for each name.
  std::vector<double> predicted_us;
};

// Measures one problem's configs of one family, a few at a time.
class Describer {
 public:
  Describer(const Problem& problem, const Target& target);

  // Adds a sample. False, and nothing is added, if no cost model covers the config.
  bool describe(const Config& config, Features& features) const;

 private:
  const Problem& problem_;
  const Target& target_;
  double limit_us_;
  Profile common_;
};

// The place of each name among the network's inputs; -1 where it has none.
std::vector<int> places_in(const Network& network, std::span<const std::string> names);

// The values of all of the network's inputs, not yet scaled.
Batch arrange(const Network& network, std::span<const int> places, const Batch& features);

// Makes `arranged` what the network sees.
void standardise(const Network& network, Batch& arranged);

}  // namespace tilehound::policy
