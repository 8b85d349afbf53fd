// Guards for a folder that other processes use too, or that someone else has made.
#pragma once

#include <filesystem>

namespace tilehound::evolve {

// Waits until no other process holds it. A folder that is missing, or on a file system without flock, is not
// locked.
class FolderLock {
 public:
  explicit FolderLock(const std::filesystem::path& folder);
  FolderLock(const FolderLock&) = delete;
  FolderLock& operator=(const FolderLock&) = delete;
  ~FolderLock();

 private:
  int descriptor_;
};

// Throws Cause::kBadInput if `path`, or anything under it, is a link, a pipe or a device. Hidden names under
// it pass: editors make such links, and nothing here opens one.
void require_plain_files(const std::filesystem::path& path);

}  // namespace tilehound::evolve
