// Every state in which `kill -9` can leave a folder.
#pragma once

#include <filesystem>
#include <functional>

namespace tilehound::evolve {

// Runs `action` in a child that stops at each system call. Whenever `folder` has changed, `check` gets a copy
// of it. Returns the number of copies.
int for_each_crash(const std::filesystem::path& folder, const std::function<void()>& action,
                   const std::function<void(const std::filesystem::path& copy)>& check);

}  // namespace tilehound::evolve
