// Whole-file reads and writes. Failures throw Error with the path and the system's reason.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace tilehound {

std::string read_file(const std::filesystem::path& path);

// Readers see the old content or the new, never a part. Creates missing folders.
void write_file_atomically(const std::filesystem::path& path, std::string_view bytes);

// tilehound's folder under the XDG cache folder. It may not exist yet.
std::filesystem::path cache_folder();

// The running program's file. Empty if the system does not say.
std::filesystem::path executable_path();

// An environment variable's value. Empty if it is not set.
std::string environment(const char* name);

}  // namespace tilehound
