#include "base/files.hpp"

#include <fcntl.h>
#include <pwd.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdlib>
#include <random>
#include <system_error>

#include "base/error.hpp"

namespace tilehound {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void fail_on_file(const char* verb, const fs::path& path, int code) {
  fail(Cause::kStorage, "cannot {} {}: {}", verb, path.string(), std::generic_category().message(code));
}

// False, with errno set, on failure.
bool write_and_sync(int descriptor, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = write(descriptor, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) return false;
    if (written > 0) bytes.remove_prefix(written);
  }
  // Without this, a crash of the machine could leave the new name on an empty file.
  return fsync(descriptor) == 0;
}

// Random, because processes on several hosts may share the folder.
fs::path temporary_beside(const fs::path& target) {
  std::random_device random;
  return target.parent_path() / formatted(".tilehound-{:08x}{:08x}.tmp", random(), random());
}

std::string home_folder() {
  std::string home = environment("HOME");
  if (!home.empty()) return home;
  passwd entry{};
  passwd* found = nullptr;
  std::array<char, 4096> strings{};
  getpwuid_r(getuid(), &entry, strings.data(), strings.size(), &found);
  if (found == nullptr) fail(Cause::kStorage, "this user has no home folder; set XDG_CACHE_HOME");
  return found->pw_dir;
}

}  // namespace

OpenFile::OpenFile(const fs::path& path, int flags)
    : descriptor_(open(path.c_str(), flags | O_CLOEXEC, 0666)) {}

OpenFile::~OpenFile() {
  if (descriptor_ >= 0) close(descriptor_);
}

std::string read_file(const fs::path& path) {
  const OpenFile file(path, O_RDONLY);
  if (file.get() < 0) fail_on_file("read", path, errno);
  std::string bytes;
  std::array<char, 16384> chunk{};
  for (;;) {
    const ssize_t count = read(file.get(), chunk.data(), chunk.size());
    if (count == 0) return bytes;
    if (count < 0 && errno != EINTR) fail_on_file("read", path, errno);
    if (count > 0) bytes.append(chunk.data(), count);
  }
}

void write_file_atomically(const fs::path& path, std::string_view bytes) {
  // A symbolic link stays one: the file behind it is replaced.
  std::error_code error;
  const fs::path target = fs::weakly_canonical(fs::absolute(path, error), error);
  if (!error) fs::create_directories(target.parent_path(), error);
  if (error) fail_on_file("write", path, error.value());

  struct stat old {};
  const bool replacing = stat(target.c_str(), &old) == 0;
  if (replacing && !S_ISREG(old.st_mode)) {
    fail(Cause::kStorage, "cannot write {}: it is not a regular file", path.string());
  }

  const fs::path temporary = temporary_beside(target);
  const OpenFile file(temporary, O_WRONLY | O_CREAT | O_EXCL);
  if (file.get() < 0) fail_on_file("write", path, errno);
  if (replacing) fchmod(file.get(), old.st_mode & ACCESSPERMS);
  if (!write_and_sync(file.get(), bytes) || rename(temporary.c_str(), target.c_str()) != 0) {
    const int code = errno;
    unlink(temporary.c_str());
    fail_on_file("write", path, code);
  }
}

fs::path cache_folder() {
  // The XDG specification says to ignore a relative path.
  const fs::path configured = environment("XDG_CACHE_HOME");
  return (configured.is_absolute() ? configured : fs::path(home_folder()) / ".cache") / "tilehound";
}

fs::path executable_path() {
  std::error_code ignored;
  return fs::read_symlink("/proc/self/exe", ignored);
}

std::string environment(const char* name) {
  // These variables choose code to load, so a set-user-ID program must not see them.
  const char* value = secure_getenv(name);
  return value == nullptr ? "" : value;
}

}  // namespace tilehound
