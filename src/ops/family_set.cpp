#include "ops/family_set.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "ops/fields.hpp"

namespace tilehound {
namespace {

// A family that the others outrank has its best configs this far down, at most.
constexpr size_t kDeepestRanking = 8192;
// Beside the built-in families, another gets one place in this many.
constexpr size_t kPlacesForEachNamedFamily = 4;

bool declares(const Family* family, std::string_view name, int value) {
  if (family == nullptr) return false;
  const auto knob = std::ranges::find(family->knobs, name, &Knob::name);
  return knob != family->knobs.end() && std::ranges::count(knob->values, value) > 0;
}

void add_if_new(std::vector<Candidate>& candidates, Candidate candidate) {
  if (std::ranges::count(candidates, candidate.config, &Candidate::config) == 0) {
    candidates.push_back(std::move(candidate));
  }
}

// The default config, then those one change away, then two.
std::vector<Candidate> rank_without_model(const Family& family, size_t count) {
  std::vector<Candidate> found{{default_config(family)}};
  for (size_t i = 0; i < found.size() && found.size() < count; ++i) {
    for (Config& next : own_variations(found[i].config)) add_if_new(found, {std::move(next)});
  }
  found.resize(std::min(count, found.size()));
  return found;
}

std::vector<Candidate> rank_family(const Family& family, const Problem& problem, const Target& target,
                                   size_t count) {
  const Family* modelled = is_builtin(family) ? &family : family.base;
  if (modelled != &family && !problem.cannot_implement(target, default_config(family)).empty()) return {};
  if (modelled == nullptr) return rank_without_model(family, count);

  std::vector<Candidate> found;
  for (size_t depth = count; found.size() < count; depth *= 4) {
    const std::vector<Candidate> ranked = problem.rank(target, depth);
    for (const auto& [config, us] : ranked) {
      if (config.family == modelled && found.size() < count)
        add_if_new(found, {carried_to(family, config), us});
    }
    if (ranked.size() < depth || depth >= kDeepestRanking) break;
  }
  return found;
}

// The knobs in which `to` differs from `from`, which is of the same family.
std::string changed_settings(const Config& from, const Config& to) {
  std::vector<std::string> changes;
  for (size_t i = 0; i < to.values.size(); ++i) {
    if (to.values[i] != from.values[i])
      changes.push_back(formatted("{}={}", to.family->knobs[i].name, to.values[i]));
  }
  return join(changes, ",");
}

}  // namespace

bool FamilySet::has(const Family& family) const {
  return std::ranges::count(named, &family) > 0 || (!only && is_builtin(family));
}

std::vector<Candidate> rank_among(const FamilySet& families, const Problem& problem, const Target& target,
                                  size_t count) {
  std::vector<std::vector<Candidate>> rankings;
  if (!families.only) rankings.push_back(problem.rank(target, count));
  for (const Family* family : families.named) {
    const size_t places =
        families.only ? count : (count + kPlacesForEachNamedFamily - 1) / kPlacesForEachNamedFamily;
    rankings.push_back(rank_family(*family, problem, target, places));
  }
  if (families.named.empty() && !families.only) return std::move(rankings[0]);

  std::vector<Candidate> merged;
  for (size_t place = 0; place < count; ++place) {
    for (const std::vector<Candidate>& ranking : rankings) {
      if (place < ranking.size() && merged.size() < count) add_if_new(merged, ranking[place]);
    }
  }
  if (merged.empty() && count > 0) {
    const Family& family = *families.named.at(0);
    const std::string reason = problem.cannot_implement(target, default_config(family));
    fail(Cause::kUnavailable, "{} has no config for it{}", family.name, reason.empty() ? "" : ": " + reason);
  }
  return merged;
}

std::vector<Candidate> neighbours_among(const FamilySet& families, const Problem& problem,
                                        const Target& target, const Config& config) {
  const Family& family = *config.family;
  std::vector<Candidate> found;
  for (const Family* heir : families.named) {
    if (heir->base == &family) add_if_new(found, {carried_to(*heir, config)});
  }
  if (is_builtin(family) || families.named.empty()) {
    for (Candidate& next : problem.neighbours(target, config)) {
      if (!families.only || families.has(*next.config.family)) found.push_back(std::move(next));
    }
    return found;
  }
  if (!families.has(family)) return found;

  for (Config& next : own_variations(config)) add_if_new(found, {std::move(next)});
  if (family.base == nullptr || base_rules_out(problem, target.device, config)) return found;
  const Config original = carried_to(*family.base, config);
  if (families.has(*family.base)) add_if_new(found, {original});
  for (const auto& [next, us] : problem.neighbours(target, original)) {
    if (next.family != family.base) continue;
    Config changed = with_known_settings(config, changed_settings(original, next));
    if (changed != config) add_if_new(found, {std::move(changed), us});
  }
  return found;
}

Config with_known_settings(Config config, std::string_view settings) {
  for (const auto& [name, value] : parse_assignments(settings)) {
    if (declares(config.family, name, parse_number<int>(name, value))) {
      config = with_settings(std::move(config), formatted("{}={}", name, value));
    }
  }
  return config;
}

std::string settings_of(const Config& config) {
  const std::string text = to_string(config);
  return std::string(parse_record(text).rest);
}

Config carried_to(const Family& family, const Config& config) {
  return with_known_settings(default_config(family), settings_of(config));
}

std::vector<Config> own_variations(const Config& config) {
  const Family& family = *config.family;
  std::vector<Config> found;
  const auto add = [&](Config next) {
    if (next != config && std::ranges::count(found, next) == 0) found.push_back(std::move(next));
  };
  for (const std::string& hint : family.hints) add(with_settings(config, hint));
  for (size_t i = 0; i < family.knobs.size(); ++i) {
    for (const int value : family.knobs[i].values) {
      if (declares(family.base, family.knobs[i].name, value)) continue;
      Config next = config;
      next.values[i] = value;
      add(std::move(next));
    }
  }
  return found;
}

bool base_rules_out(const Problem& problem, const gpu::Device& device, const Config& config) {
  const Family* base = config.family->base;
  return base != nullptr && !problem.cannot_implement({device}, carried_to(*base, config)).empty();
}

}  // namespace tilehound
