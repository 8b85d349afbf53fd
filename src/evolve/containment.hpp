// Keeps untrusted source from naming any file but its family's own and the built-in headers.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "ops/family.hpp"

namespace tilehound::evolve {

// All of these throw Cause::kBadInput.

// Relative, with no "..", and nothing hidden.
void require_plain_path(std::string_view path);

// A file that a family may have. Returns what it includes.
std::vector<std::string> require_family_file(const std::string& path, std::string_view text);

// make_family, if every file passes and includes only what the compiler will be handed.
Family contained_family(const FamilyFiles& files);

}  // namespace tilehound::evolve
