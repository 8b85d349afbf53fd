// Adopted families: versions that passed their exam, which `tune` searches beside the built-in ones.
#pragma once

#include <filesystem>
#include <functional>
#include <string_view>
#include <vector>

#include "ops/family.hpp"

namespace tilehound::evolve {

class Workspace;
struct Try;

// TILEHOUND_FAMILIES, or else a folder beside the default database. Each family is a folder in it.
std::filesystem::path adopted_folder();

// One that cannot be loaded costs a warning.
std::vector<const Family*> load_adopted_families(const std::function<void(std::string_view)>& warn);

// All or nothing. Returns the family's new folder. Throws Cause::kUnavailable unless the version has passed
// its exam.
std::filesystem::path adopt(const Workspace& workspace, const Try& version);

}  // namespace tilehound::evolve
