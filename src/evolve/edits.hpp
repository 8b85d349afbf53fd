// Changes to a family's files, in the form that models write most reliably:
//
//   kernel.cuh
//   <<<<<<< SEARCH
//   text that occurs once
//   =======
//   what replaces it
//   >>>>>>> REPLACE
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "ops/family.hpp"

namespace tilehound::evolve {

struct Edit {
  std::string path;
  std::string before;  // Empty for a new file.
  std::string after;
};

// Text outside the blocks is ignored. Throws Cause::kBadInput for a block that has no path or no end.
std::vector<Edit> parse_edits(std::string_view text);
std::string to_string(const std::vector<Edit>& edits);

// An edit of a built-in header gives the family its own copy. Throws Cause::kBadInput, and says which edit
// does not fit.
FamilyFiles with_edits(FamilyFiles files, const std::vector<Edit>& edits);

// What leads from one to the other. A file that `to` lacks is emptied, or made the built-in header again.
std::vector<Edit> edits_between(const FamilyFiles& from, const FamilyFiles& to);

// Makes in `files` the changes that lead from `from` to `to`, by diff3. Returns the paths where both changed
// the same lines. Those then have both texts, between diff3's marks.
std::vector<std::string> merge_into(FamilyFiles& files, const FamilyFiles& from, const FamilyFiles& to);

// What leads from one to the other, for reading: lines that begin with -, + or a blank.
std::string difference(const FamilyFiles& from, const FamilyFiles& to);

}  // namespace tilehound::evolve
