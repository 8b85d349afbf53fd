// Ranking and neighbours over families from outside. An operation's cost models know only the built-in ones,
// so an outside family borrows its base's, knob by knob, or does without.
#pragma once

#include <string_view>
#include <vector>

#include "ops/problem.hpp"

namespace tilehound {

// What a search covers.
struct FamilySet {
  std::vector<const Family*> named;
  bool only = false;  // Otherwise, the built-in families as well.

  bool has(const Family& family) const;
};

// As Problem::rank and Problem::neighbours. A family without a base has no predicted times. Throws
// Cause::kUnavailable if none of the families can run the problem.
std::vector<Candidate> rank_among(const FamilySet& families, const Problem& problem, const Target& target,
                                  size_t count);
std::vector<Candidate> neighbours_among(const FamilySet& families, const Problem& problem,
                                        const Target& target, const Config& config);

// `config`, with those of `settings` ("stages=5,store=1") that its family declares.
Config with_known_settings(Config config, std::string_view settings);

// "stages=5,store=1,...", with every knob.
std::string settings_of(const Config& config);

// The config of `family` that is most like `config`.
Config carried_to(const Family& family, const Config& config);

// What the base's model would never propose: `config` with each hint, and with each value that the base
// lacks.
std::vector<Config> own_variations(const Config& config);

// Whether the base's model holds `config` to be infeasible. Changed source may run it all the same.
bool base_rules_out(const Problem& problem, const gpu::Device& device, const Config& config);

}  // namespace tilehound
