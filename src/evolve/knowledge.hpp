// Every text that the agent may read: the working copy, the built-in headers, and the notes.
#pragma once

#include <map>
#include <string>

#include "evolve/workspace.hpp"

namespace tilehound::evolve {

constexpr std::string_view kNotesFolder = "notes/";

// By path. A tool looks a path up here, so the agent's own text never reaches the file system.
std::map<std::string, std::string> readable_files(const Workspace& workspace);

}  // namespace tilehound::evolve
