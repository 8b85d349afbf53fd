// Text for the agent to read: some of tilehound's own pages, and the user's folders.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "evolve/records.hpp"

namespace tilehound::evolve {

constexpr std::string_view kNotesFolder = "notes/";

// Sets the task's folders, once it has its problems. A workspace may come from anyone, so that this user
// named them is recorded outside it, in the cache folder.
void name_notes(Task& task, const std::vector<std::string>& folders);

struct Notes {
  std::map<std::string, std::string> files;  // By a path that begins with kNotesFolder.
  std::vector<std::string> left_out;         // A sentence for each, with the cause.
};

Notes read_notes(const Task& task);

// The project's pages that link to an operation's kernels or show a problem of it, by their paths.
std::vector<std::string> notes_on(std::string_view operation);

}  // namespace tilehound::evolve
