#include "evolve/folder.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include "base/error.hpp"

namespace tilehound::evolve {

FolderLock::FolderLock(const std::filesystem::path& folder)
    : descriptor_(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC)) {
  if (descriptor_ >= 0) flock(descriptor_, LOCK_EX);
}

FolderLock::~FolderLock() {
  if (descriptor_ >= 0) close(descriptor_);
}

void require_plain_files(const std::filesystem::path& path) {
  const std::filesystem::file_status status = std::filesystem::symlink_status(path);
  if (is_symlink(status) || is_other(status)) {
    fail(Cause::kBadInput, "{} is a {}, which may lead outside the workspace; remove it, or put a copy there",
         path.string(), is_symlink(status) ? "link" : "pipe or a device");
  }
  if (!is_directory(status)) return;
  for (const auto& entry : std::filesystem::directory_iterator(path)) {
    if (!entry.path().filename().string().starts_with('.')) require_plain_files(entry.path());
  }
}

}  // namespace tilehound::evolve
