// Which configs a search tries, and in what order.
#pragma once

#include <functional>
#include <memory>
#include <string_view>

#include "policy/policy.hpp"
#include "search/history.hpp"

namespace tilehound::search {

enum class Method {
  kPolicy,      // The policy's best, then whatever it expects to gain most from, given the times so far.
  kRefine,      // The cost model's best, then neighbours of the fastest.
  kModel,       // The cost model's best alone.
  kRandom,      // Feasible configs of the family that the cost model prefers, each as likely as another.
  kExhaustive,  // All that the cost model ranks, then the neighbours of all.
};

constexpr Method kDefaultMethod = Method::kPolicy;

std::string_view to_string(Method method);
Method parse_method(std::string_view text);

// A search has three rounds, which end at two, three and four quarters of its width.
constexpr int kRounds = 3;
constexpr size_t quota_after(int round, int width) {
  return static_cast<size_t>(width * (round + 2) + 3) / 4;
}

// One problem's search, before a round.
struct SearchState {
  const Problem& problem;
  const Target& target;
  const History& history;
  int round = 0;
  size_t quota = 0;  // How many configs the search will have tried after it.
  std::function<bool(const Config&)> compiled = [](const Config&) { return true; };
};

struct Strategy {
  Method method = kDefaultMethod;
  std::shared_ptr<const policy::Policy> policy;  // Null for the shipped one.
  unsigned seed = 0;

  // Whether it is a policy that has learnt from such problems.
  bool is_trained(const FamilySet& families, const Problem& problem, const Target& target) const;

  // The most promising first. The caller skips those that it has tried, and takes as many as it has room for.
  std::vector<Candidate> propose(const SearchState& now, const FamilySet& families = {}) const;
};

// What the strategy would try first, for commands that do not search.
std::vector<Candidate> first_guesses(const Strategy& strategy, const FamilySet& families,
                                     const Problem& problem, const Target& target, size_t count);

}  // namespace tilehound::search
