// What tilehound knows before it has measured anything: the files in data/shipped, embedded at build time.
#pragma once

#include <optional>
#include <string_view>

#include "policy/advisor.hpp"

namespace tilehound::policy {

// Empty if there is no such file.
std::string_view shipped_file(std::string_view name);

const Policy& shipped_policy();

// default_policy(), read once. If that fails it is the shipped one, since serving must go on.
struct ServingPolicy {
  Policy policy;
  std::string warning;
};
const ServingPolicy& serving_policy();

// A table of winners has a line "problem objective config" for each, in the order of their bytes.
std::string winner_line(const Problem& problem, const Objective& objective, const Config& config);
// The name of the table for this GPU model, whether one is shipped or not.
std::string table_name(const gpu::Device& device);

// Nothing unless the table has this very problem and objective, with a config that can run it here.
std::optional<Config> look_up(std::string_view table, const Problem& problem, const Target& target);
std::optional<Config> shipped_winner(const Problem& problem, const Target& target);

// What to run with no measurement, best first: the shipped winner, then the policy's ranking.
std::vector<Candidate> first_choices(const Policy& policy, const Problem& problem, const Target& target,
                                     size_t count, const Advisor::Filter& allowed = {});

}  // namespace tilehound::policy
