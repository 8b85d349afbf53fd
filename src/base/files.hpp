// Whole-file reads and writes. Failures throw Error with the path and the system's reason.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace tilehound {

// Owns a descriptor, which is -1, with errno set, if the file could not be opened.
class OpenFile {
 public:
  OpenFile(const std::filesystem::path& path, int flags);
  OpenFile(const OpenFile&) = delete;
  OpenFile& operator=(const OpenFile&) = delete;
  ~OpenFile();
  int get() const { return descriptor_; }

 private:
  int descriptor_;
};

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
