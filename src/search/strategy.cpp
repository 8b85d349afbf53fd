#include "search/strategy.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <numbers>
#include <random>

#include "base/error.hpp"
#include "policy/advisor.hpp"
#include "policy/shipped.hpp"

namespace tilehound::search {
namespace {

constexpr std::array<std::string_view, 5> kMethodNames = {"policy", "refine", "model", "random",
                                                          "exhaustive"};

// Each knob that is only for other kinds of problem would halve the share of draws that are feasible. So a
// knob that none of the probes may change keeps its value.
std::vector<int> choices_for(size_t knob, const std::vector<Candidate>& probes, const SearchState& now) {
  const int usual = probes[0].config.values[knob];
  const std::vector<int>& values = probes[0].config.family->knobs[knob].values;
  for (const Candidate& probe : probes) {
    Config config = probe.config;
    for (const int value : values) {
      config.values[knob] = value;
      if (value != usual && now.problem.cannot_implement(now.target, config).empty()) return values;
    }
  }
  return {usual};
}

// Every problem draws the same sequence, so that problems of one kind share their compiled kernels.
std::vector<Candidate> random_draws(const FamilySet& families, unsigned seed, const SearchState& now) {
  constexpr double kMostMisses = 500'000;
  constexpr double kMissesForEachConfig = 20;
  constexpr size_t kProbes = 200;
  std::vector<Candidate> probes = rank_among(families, now.problem, now.target, kProbes);
  const Candidate first = probes.at(0);
  std::erase_if(probes, [&](const Candidate& each) { return each.config.family != first.config.family; });
  probes.push_back({default_config(*first.config.family)});
  std::vector<std::vector<int>> choices;
  for (size_t i = 0; i < first.config.values.size(); ++i) choices.push_back(choices_for(i, probes, now));
  // A small space runs out.
  double patience = kMissesForEachConfig;
  for (const std::vector<int>& values : choices)
    patience = std::min(patience * static_cast<double>(values.size()), kMostMisses);

  std::mt19937 random(seed);
  std::vector<Candidate> found;
  Config config = first.config;
  for (int misses = 0; found.size() < now.quota && misses < patience; ++misses) {
    for (size_t i = 0; i < choices.size(); ++i) config.values[i] = choices[i][random() % choices[i].size()];
    if (!now.problem.cannot_implement(now.target, config).empty()) continue;
    if (std::ranges::count(found, config, &Candidate::config) > 0) continue;
    found.push_back({config});
    misses = 0;
  }
  if (found.empty()) found.push_back(first);
  return found;
}

// Of a time whose error has this spread, both in the logarithm.
double expected_improvement(double best_us, double expected_us, double spread) {
  const double lead = std::log(best_us / expected_us) / spread;
  return spread * (lead * std::erfc(-lead / std::numbers::sqrt2) / 2 +
                   std::exp(-lead * lead / 2) / std::sqrt(2 * std::numbers::pi));
}

// A long run passes over most configs that it has not compiled. Problems share more of the cost model's
// configs than of polished ones, so those that are compiled follow, one for each that may be passed over.
void add_substitutes(const SearchState& now, policy::Advisor& advisor, std::vector<Candidate>& found) {
  auto wanted = std::ranges::count_if(found, [&](const Candidate& each) {
    return !now.history.has(each.config) && !now.compiled(each.config);
  });
  if (wanted == 0) return;
  for (Candidate& next : advisor.reconsider(now.problem.rank(now.target, policy::kMenuSize))) {
    if (now.history.has(next.config) || std::ranges::count(found, next.config, &Candidate::config) > 0)
      continue;
    if (now.compiled(next.config) && wanted-- > 0) found.push_back(std::move(next));
  }
}

// By expected improvement, from the policy's times adjusted by those measured.
std::vector<Candidate> follow_up(const SearchState& now, const std::vector<History::Entry>& fastest_first,
                                 policy::Advisor& advisor) {
  constexpr size_t kParents = 3;
  // The policy often knows a fast config that lies too deep in the cost model's order for the first round.
  constexpr size_t kUnrelated = 200;
  constexpr double kNeighbourSpread = 0.015;
  constexpr double kUnrelatedSpread = 0.035;
  // Compiling takes as long as screening hundreds of short kernels.
  constexpr double kWorthIfUncompiled = 0.7;
  std::multimap<double, Candidate, std::greater<>> by_worth;
  const auto add = [&](const Candidate& next, double error, double spread) {
    if (now.history.has(next.config)) return;
    const double gain = expected_improvement(fastest_first[0].verdict.us, next.predicted_us * error, spread);
    by_worth.emplace(gain * (now.compiled(next.config) ? 1 : kWorthIfUncompiled), next);
  };

  std::vector<double> errors;  // Measured times over the policy's.
  for (const auto& [config, verdict] : fastest_first) {
    const double us = advisor.time_of(config);
    if (us == 0) continue;
    errors.push_back(verdict.us / us);
    if (errors.size() > kParents) continue;
    for (const Candidate& next : advisor.reconsider(now.problem.neighbours(now.target, config)))
      add(next, errors.back(), kNeighbourSpread);
  }
  std::ranges::sort(errors);
  const double usual_error = errors.empty() ? 1 : errors[(errors.size() - 1) / 2];
  for (const Candidate& next : advisor.rank(std::max(now.quota, kUnrelated)))
    add(next, usual_error, kUnrelatedSpread);
  return mapped(by_worth, [](const auto& each) { return each.second; });
}

// Nothing where the policy knows nothing, of the domain or of a family from outside.
std::optional<std::vector<Candidate>> by_policy(const policy::Policy& policy, const FamilySet& families,
                                                const SearchState& now) {
  if (families.only || !families.named.empty()) return std::nullopt;
  const std::vector<History::Entry> fastest_first = now.history.fastest_first();
  const bool opening = now.round == 0 || fastest_first.empty();
  policy::Advisor advisor(policy, now.problem, now.target);
  if (!opening && !advisor.is_trained()) return std::nullopt;
  std::vector<Candidate> found = opening ? policy::first_choices(policy, now.problem, now.target, now.quota)
                                         : follow_up(now, fastest_first, advisor);
  if (advisor.is_trained()) add_substitutes(now, advisor, found);
  return found;
}

}  // namespace

std::string_view to_string(Method method) { return kMethodNames.at(static_cast<size_t>(method)); }

Method parse_method(std::string_view text) {
  const auto* const found = std::ranges::find(kMethodNames, text);
  if (found == kMethodNames.end()) {
    fail(Cause::kBadInput, "the strategy is \"{}\"; expected one of {}", text, join(kMethodNames, ", "));
  }
  return static_cast<Method>(found - kMethodNames.begin());
}

bool Strategy::is_trained(const FamilySet& families, const Problem& problem, const Target& target) const {
  return method == Method::kPolicy && !families.only && families.named.empty() &&
         policy::Advisor(policy ? *policy : policy::shipped_policy(), problem, target).is_trained();
}

std::vector<Candidate> Strategy::propose(const SearchState& now, const FamilySet& families) const {
  if (method == Method::kRandom) return random_draws(families, seed, now);
  if (method == Method::kPolicy) {
    if (auto found = by_policy(policy ? *policy : policy::shipped_policy(), families, now)) return *found;
  }
  std::vector<Candidate> found;
  const auto add = [&](std::vector<Candidate> more) { std::ranges::move(more, std::back_inserter(found)); };
  if (now.round > 0 && (method == Method::kRefine || method == Method::kPolicy))
    add(untried_neighbours(now.problem, now.target, now.history, now.compiled, families));
  add(rank_among(families, now.problem, now.target, now.quota));
  if (method != Method::kExhaustive) return found;
  for (const History::Entry& entry : now.history.fastest_first())
    add(neighbours_among(families, now.problem, now.target, entry.config));
  return found;
}

std::vector<Candidate> first_guesses(const Strategy& strategy, const FamilySet& families,
                                     const Problem& problem, const Target& target, size_t count) {
  return strategy.propose({problem, target, History{}, 0, count}, families);
}

}  // namespace tilehound::search
