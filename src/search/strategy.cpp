#include "search/strategy.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>
#include <random>

#include "base/error.hpp"
#include "policy/advisor.hpp"
#include "policy/shipped.hpp"

namespace tilehound::search {
namespace {

constexpr std::array<std::string_view, 5> kMethodNames = {"policy", "refine", "model", "random",
                                                          "exhaustive"};

void append_all(std::vector<Candidate>& candidates, std::vector<Candidate> more) {
  std::ranges::move(more, std::back_inserter(candidates));
}

class ModelStrategy : public Strategy {
 public:
  explicit ModelStrategy(FamilySet families) : families_(std::move(families)) {}

  std::vector<Candidate> propose(const SearchState& now) const override {
    return rank_among(families_, now.problem, now.target, now.quota);
  }

 protected:
  const FamilySet& families() const { return families_; }

 private:
  FamilySet families_;
};

class RefineStrategy : public ModelStrategy {
 public:
  using ModelStrategy::ModelStrategy;

  std::vector<Candidate> propose(const SearchState& now) const override {
    std::vector<Candidate> found;
    if (now.round > 0)
      found = untried_neighbours(now.problem, now.target, now.history, now.compiled, families());
    append_all(found, ModelStrategy::propose(now));
    return found;
  }
};

class ExhaustiveStrategy final : public ModelStrategy {
 public:
  using ModelStrategy::ModelStrategy;

  std::vector<Candidate> propose(const SearchState& now) const override {
    std::vector<Candidate> found = ModelStrategy::propose(now);
    for (const History::Entry& entry : now.history.fastest_first()) {
      append_all(found, neighbours_among(families(), now.problem, now.target, entry.config));
    }
    return found;
  }
};

class RandomStrategy final : public ModelStrategy {
 public:
  RandomStrategy(FamilySet families, unsigned seed) : ModelStrategy(std::move(families)), seed_(seed) {}

  // Every problem draws the same sequence, so that problems of one kind share their compiled kernels.
  std::vector<Candidate> propose(const SearchState& now) const override {
    constexpr int kMostMisses = 500'000;
    constexpr size_t kProbes = 200;
    std::vector<Candidate> probes = rank_among(families(), now.problem, now.target, kProbes);
    const Candidate first = probes.at(0);
    std::erase_if(probes, [&](const Candidate& each) { return each.config.family != first.config.family; });
    probes.push_back({default_config(*first.config.family)});
    std::vector<std::vector<int>> choices;
    for (size_t i = 0; i < first.config.values.size(); ++i) choices.push_back(choices_for(i, probes, now));

    std::mt19937 random(seed_);
    std::vector<Candidate> found;
    Config config = first.config;
    for (int misses = 0; found.size() < now.quota && misses < kMostMisses; ++misses) {
      for (size_t i = 0; i < choices.size(); ++i) config.values[i] = choices[i][random() % choices[i].size()];
      if (!now.problem.cannot_implement(now.target, config).empty()) continue;
      if (std::ranges::count(found, config, &Candidate::config) > 0) continue;
      found.push_back({config});
      misses = 0;
    }
    if (found.empty()) found.push_back(first);
    return found;
  }

 private:
  // Each knob that is only for other kinds of problem would halve the share of draws that are feasible. So a
  // knob that none of the probes may change keeps its value.
  static std::vector<int> choices_for(size_t knob, const std::vector<Candidate>& probes,
                                      const SearchState& now) {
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

  unsigned seed_;
};

// The policy's times, adjusted by those measured, with the spread of their errors in the logarithm.
class ExpectedImprovement {
 public:
  ExpectedImprovement(const SearchState& now, double best_us) : now_(now), best_us_(best_us) {}

  void add(Candidate candidate, double expected_us, double spread) {
    // Compiling takes as long as screening hundreds of short kernels.
    constexpr double kWorthIfUncompiled = 0.7;
    if (now_.history.has(candidate.config)) return;
    const double lead = std::log(best_us_ / expected_us) / spread;
    const double expected = spread * (lead * std::erfc(-lead / std::numbers::sqrt2) / 2 +
                                      std::exp(-lead * lead / 2) / std::sqrt(2 * std::numbers::pi));
    const double worth = expected * (now_.compiled(candidate.config) ? 1 : kWorthIfUncompiled);
    scored_.emplace_back(worth, std::move(candidate));
  }

  // By expected improvement.
  std::vector<Candidate> in_order() {
    std::ranges::stable_sort(scored_, std::greater{}, &Scored::first);
    std::vector<Candidate> ordered(scored_.size());
    std::ranges::transform(scored_, ordered.begin(), &Scored::second);
    return ordered;
  }

 private:
  using Scored = std::pair<double, Candidate>;

  const SearchState& now_;
  double best_us_;
  std::vector<Scored> scored_;
};

// Where the policy knows nothing, of the domain or of a family from outside, it refines.
class PolicyStrategy final : public RefineStrategy {
 public:
  PolicyStrategy(FamilySet families, StrategyOptions options)
      : RefineStrategy(std::move(families)), options_(std::move(options)) {}

  std::vector<Candidate> propose(const SearchState& now) const override {
    if (families().only || !families().named.empty()) return RefineStrategy::propose(now);
    const policy::Policy& policy = options_.policy_in_use();
    const std::vector<History::Entry> fastest_first = now.history.fastest_first();
    const bool opening = now.round == 0 || fastest_first.empty();
    policy::Advisor advisor(policy, now.problem, now.target);
    if (!opening && !advisor.is_trained()) return RefineStrategy::propose(now);
    std::vector<Candidate> found = opening ? policy::first_choices(policy, now.problem, now.target, now.quota)
                                           : follow_up(now, fastest_first, advisor);
    if (advisor.is_trained()) add_substitutes(now, advisor, found);
    return found;
  }

 private:
  // A long run passes over most configs that it has not compiled. Problems share more of the cost model's
  // configs than of polished ones, so those that are compiled follow, one for each that may be passed over.
  static void add_substitutes(const SearchState& now, policy::Advisor& advisor,
                              std::vector<Candidate>& found) {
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

  static std::vector<Candidate> follow_up(const SearchState& now,
                                          const std::vector<History::Entry>& fastest_first,
                                          policy::Advisor& advisor) {
    constexpr size_t kParents = 3;
    // The policy often knows a fast config that lies too deep in the cost model's order for the first round.
    constexpr size_t kUnrelated = 200;
    constexpr double kNeighbourSpread = 0.015;
    constexpr double kUnrelatedSpread = 0.035;
    ExpectedImprovement improvement(now, fastest_first[0].verdict.us);

    std::vector<double> errors;  // Measured times over the policy's.
    for (const auto& [config, verdict] : fastest_first) {
      const double us = advisor.time_of(config);
      if (us == 0) continue;
      errors.push_back(verdict.us / us);
      if (errors.size() > kParents) continue;
      for (const Candidate& next : advisor.reconsider(now.problem.neighbours(now.target, config))) {
        improvement.add(next, next.predicted_us * errors.back(), kNeighbourSpread);
      }
    }
    std::ranges::sort(errors);
    const double usual_error = errors.empty() ? 1 : errors[(errors.size() - 1) / 2];
    for (const Candidate& next : advisor.rank(std::max(now.quota, kUnrelated))) {
      improvement.add(next, next.predicted_us * usual_error, kUnrelatedSpread);
    }
    return improvement.in_order();
  }

  StrategyOptions options_;
};

}  // namespace

std::string_view to_string(Method method) { return kMethodNames.at(static_cast<size_t>(method)); }

Method parse_method(std::string_view text) {
  const auto* const found = std::ranges::find(kMethodNames, text);
  if (found == kMethodNames.end()) {
    fail(Cause::kBadInput, "the strategy is \"{}\"; expected one of {}", text, join(kMethodNames, ", "));
  }
  return static_cast<Method>(found - kMethodNames.begin());
}

const policy::Policy& StrategyOptions::policy_in_use() const {
  return policy ? *policy : policy::shipped_policy();
}

std::unique_ptr<Strategy> make_strategy(const StrategyOptions& options, const FamilySet& families) {
  switch (options.method) {
    case Method::kPolicy:
      return std::make_unique<PolicyStrategy>(families, options);
    case Method::kRefine:
      return std::make_unique<RefineStrategy>(families);
    case Method::kModel:
      return std::make_unique<ModelStrategy>(families);
    case Method::kRandom:
      return std::make_unique<RandomStrategy>(families, options.seed);
    case Method::kExhaustive:
      return std::make_unique<ExhaustiveStrategy>(families);
  }
  return nullptr;
}

std::vector<Candidate> first_guesses(const StrategyOptions& options, const FamilySet& families,
                                     const Problem& problem, const Target& target, size_t count) {
  return make_strategy(options, families)->propose({problem, target, History{}, 0, count});
}

}  // namespace tilehound::search
