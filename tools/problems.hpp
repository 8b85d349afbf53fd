// Lists of problems, written as patterns. In a pattern, {a|b} is either text, {8..512} is a number whose
// logarithm is even over that range, and {64..4096/64} is such a multiple of 64.
#pragma once

#include <filesystem>

#include "sources/sources.hpp"

namespace tilehound::search {

// Problems that are recorded and scored together, such as paged attention.
struct Subject {
  std::string name;
  std::vector<ProblemPtr> practice;
  std::vector<ProblemPtr> held_out;
  bool has_stock =
      false;  // Programs run its problems on the referee's baseline. Its heading ends with "stock".
};

// A line "[NAME PRACTICE HELD_OUT]" gives a subject's name and counts, and the patterns below it take turns.
// The same text always gives the same problems. None comes twice, none is among `taken`, and none would take
// an H100 much over a millisecond. Throws Cause::kBadInput.
std::vector<Subject> draw_subjects(const std::filesystem::path& path,
                                   const std::vector<sources::Entry>& taken);

// Each line is a SOURCE of `tune`, taken with every choice of its alternatives. Throws Cause::kBadInput.
std::vector<sources::Entry> read_layers(const std::filesystem::path& path);

}  // namespace tilehound::search
