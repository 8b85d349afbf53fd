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

class Ledger {
 public:
  struct Line {
    Config config;
    Verdict verdict;
  };

  // Replaces an earlier verdict on the same config.
  void record(const Config& config, const Verdict& verdict);
  bool has(const Config& config) const;
  size_t size() const { return lines_.size(); }
  const std::vector<Line>& lines() const { return lines_; }

  // Those that were timed and not refused since, the fastest first.
  std::vector<Line> standings() const;

 private:
  std::vector<Line> lines_;
};

// The neighbours of the fastest config, and of the runner-up if it is close, that the ledger lacks, in the
// order in which to try them. One that is `compiled` goes ahead of a few more promising ones that are not.
std::vector<Candidate> untried_neighbours(const Problem& problem, const Target& target, const Ledger& ledger,
                                          const std::function<bool(const Config&)>& compiled,
                                          const FamilySet& families = {});

}  // namespace tilehound::search
