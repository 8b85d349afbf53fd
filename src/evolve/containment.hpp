// Guards for what others have made or also use: an untrusted family's files, and a folder. What those files
// include needs no check: the compiler sees no others.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "base/files.hpp"
#include "ops/family.hpp"

namespace tilehound::evolve {

// These three throw Cause::kBadInput.

// Relative, with no "..", and nothing hidden.
void require_plain_path(std::string_view path);

void require_family_file(const std::string& path, std::string_view text);

// make_family, if every file passes.
Family contained_family(const FamilyFiles& files);

// Waits until no other process holds it. A folder that is missing, or on a file system without flock, is not
// locked.
struct FolderLock : OpenFile {
  explicit FolderLock(const std::filesystem::path& folder);
};

// Throws Cause::kBadInput if `path`, or anything under it, is a link, a pipe or a device. Hidden names under
// it pass: editors make such links, and nothing here opens one.
void require_plain_files(const std::filesystem::path& path);

}  // namespace tilehound::evolve
