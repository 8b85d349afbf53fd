// The files that an untrusted family may have. What they include needs no check: the compiler sees no others.
#pragma once

#include <string>
#include <string_view>

#include "ops/family.hpp"

namespace tilehound::evolve {

// All of these throw Cause::kBadInput.

// Relative, with no "..", and nothing hidden.
void require_plain_path(std::string_view path);

void require_family_file(const std::string& path, std::string_view text);

// make_family, if every file passes.
Family contained_family(const FamilyFiles& files);

}  // namespace tilehound::evolve
