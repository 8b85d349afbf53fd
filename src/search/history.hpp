// What is known about one problem's configs, and which to try next.
#pragma once

#include <functional>
#include <optional>
#include <string_view>
#include <vector>

#include "ops/family_set.hpp"
#include "ops/result.hpp"

namespace tilehound::search {

// Nothing if this version of tilehound lacks the stored config's family, or one of its knobs.
std::optional<Config> known_config(std::string_view text);

class History {
 public:
  struct Entry {
    Config config;
    Verdict verdict;
  };

  // Replaces an earlier verdict on the same config.
  void record(const Config& config, const Verdict& verdict);
  bool has(const Config& config) const;
  size_t size() const { return entries_.size(); }
  const std::vector<Entry>& entries() const { return entries_; }

  // Those that were timed and not refused since, the fastest first.
  std::vector<Entry> fastest_first() const;

 private:
  std::vector<Entry> entries_;
};

// The neighbours of the fastest config, and of the runner-up if it is close, that the history lacks, in the
// order in which to try them. One that is `compiled` goes ahead of a few more promising ones that are not.
std::vector<Candidate> untried_neighbours(const Problem& problem, const Target& target,
                                          const History& history,
                                          const std::function<bool(const Config&)>& compiled,
                                          const FamilySet& families = {});

}  // namespace tilehound::search
