// The stored format, and how a file is recognised, checked and opened.
#pragma once

#include <filesystem>

#include "db/sqlite.hpp"

namespace tilehound::db {

struct File {
  Connection connection;
  bool pack = false;
};

// Neither changes a file that it refuses.
File open_for_reading(const std::filesystem::path& path);
File open_for_writing(const std::filesystem::path& path);

// An empty database that is never saved.
Connection database_in_memory();

// An empty pack in memory, which is to be saved as `path`. Throws Cause::kBadInput if that would replace
// anything but a pack.
Connection new_pack(const std::filesystem::path& path);

}  // namespace tilehound::db
