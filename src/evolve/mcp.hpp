// The tools, as a Model Context Protocol server: one JSON-RPC message a line.
#pragma once

#include <iosfwd>
#include <string_view>

#include "evolve/tools.hpp"

namespace tilehound::evolve {

// Until `in` ends. It speaks the revisions that open with `initialize`, and those that name theirs in each
// request.
void serve_mcp(const Toolbox& toolbox, std::string_view program_version, std::istream& in, std::ostream& out);

}  // namespace tilehound::evolve
