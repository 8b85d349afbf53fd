#include "search/history.hpp"

#include <algorithm>
#include <map>

#include "base/error.hpp"

namespace tilehound::search {
namespace {

// A runner-up that is slower than this, relative to the leader, is not worth exploring.
constexpr double kCloseToLeader = 1.1;
// Places in the queue that a neighbour loses if it must be compiled, which takes as long as screening
// hundreds of short kernels.
constexpr size_t kCompileHandicap = 6;

}  // namespace

std::optional<Config> known_config(std::string_view text) {
  try {
    return parse_config(text);
  } catch (const Error&) {
    return std::nullopt;
  }
}

void History::record(const Config& config, const Verdict& verdict) {
  const auto entry = std::ranges::find(entries_, config, &Entry::config);
  if (entry == entries_.end()) {
    entries_.push_back({config, verdict});
  } else {
    entry->verdict = verdict;
  }
}

bool History::has(const Config& config) const {
  return std::ranges::find(entries_, config, &Entry::config) != entries_.end();
}

std::vector<History::Entry> History::fastest_first() const {
  std::vector<Entry> timed = entries_;
  std::erase_if(timed, [](const Entry& entry) { return entry.verdict.outcome != Outcome::kTimed; });
  std::ranges::stable_sort(timed, {}, [](const Entry& entry) { return entry.verdict.us; });
  return timed;
}

std::vector<Candidate> untried_neighbours(const Problem& problem, const Target& target,
                                          const History& history,
                                          const std::function<bool(const Config&)>& compiled,
                                          const FamilySet& families) {
  std::multimap<size_t, Candidate> queue;  // By place.
  const auto enqueue = [&](const Config& parent, size_t place, size_t stride) {
    for (Candidate& neighbour : neighbours_among(families, problem, target, parent)) {
      const auto same = [&](const auto& other) { return other.second.config == neighbour.config; };
      if (history.has(neighbour.config) || std::ranges::any_of(queue, same)) continue;
      const size_t handicap = compiled(neighbour.config) ? 0 : kCompileHandicap;
      queue.emplace(place + handicap, std::move(neighbour));
      place += stride;
    }
  };

  // The leader's neighbours get two places for each of the runner-up's.
  const std::vector<History::Entry> fastest_first = history.fastest_first();
  if (!fastest_first.empty()) enqueue(fastest_first[0].config, 0, 1);
  if (fastest_first.size() > 1 &&
      fastest_first[1].verdict.us <= fastest_first[0].verdict.us * kCloseToLeader) {
    enqueue(fastest_first[1].config, 1, 2);
  }
  return mapped(queue, [](const auto& each) { return each.second; });
}

}  // namespace tilehound::search
