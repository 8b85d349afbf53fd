// Compiler outcomes on disk.
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <ctime>
#include <mutex>
#include <tuple>
#include <vector>

#include "base/error.hpp"
#include "base/files.hpp"
#include "base/hash.hpp"
#include "jit/compiler.hpp"
#include "jit/nvrtc.hpp"

namespace tilehound::jit {
namespace {

// An entry is a checksum, then the encoded result. The checksum covers the key, so it also exposes an entry
// that is under the wrong name. A new format takes a new folder.
constexpr size_t kChecksumDigits = 32;

std::filesystem::path entry_path(const std::string& key) {
  return cache_folder() / "kernels-v1" / key.substr(0, 2) / key.substr(2);
}

// Keys are hashes, so they spread evenly over the 256 folders, and each folder can keep its own share of the
// bound. A write then looks at a few hundred files, and processes need neither a lock nor an index.
constexpr int64_t kCacheBytes = int64_t{1} << 30;
constexpr int64_t kFolderBytes = kCacheBytes / 256;

// A file's modification time is that of its last use. Losing a race here costs one more compilation at worst.
void evict_least_recently_used(const std::filesystem::path& folder) {
  constexpr int64_t kDiskBlock = 4096;
  constexpr time_t kLongestWriteSeconds = 3600;
  std::vector<std::tuple<time_t, long, int64_t, std::string>> files;
  std::error_code error;
  for (std::filesystem::directory_iterator it(folder, error), end; !error && it != end; it.increment(error)) {
    struct stat status {};
    if (lstat(it->path().c_str(), &status) != 0) continue;
    // A hidden file is another process's write in progress, or what a killed one left.
    if (it->path().filename().string().starts_with('.') &&
        time(nullptr) - status.st_mtime < kLongestWriteSeconds)
      continue;
    files.emplace_back(status.st_mtim.tv_sec, status.st_mtim.tv_nsec, status.st_size, it->path());
  }
  std::ranges::sort(files, std::greater{});
  int64_t total = 0;
  for (const auto& [seconds, nanoseconds, bytes, path] : files) {
    total += (bytes + kDiskBlock - 1) / kDiskBlock * kDiskBlock;
    if (total > kFolderBytes) unlink(path.c_str());
  }
}

std::mutex warning_mutex;
std::string latest_warning;

}  // namespace

std::optional<Compiled> read_cached(const std::string& key) try {
  const std::filesystem::path path = entry_path(key);
  const std::string entry = read_file(path);
  if (entry.size() <= kChecksumDigits) return std::nullopt;
  const std::string body = entry.substr(kChecksumDigits);
  if (!entry.starts_with(content_hash(key + body))) return std::nullopt;
  utimensat(AT_FDCWD, path.c_str(), nullptr, 0);
  return decode_compiled(body);
} catch (const Error&) {
  return std::nullopt;
}

void write_cached(const std::string& key, const Compiled& compiled) try {
  if (compiled.kind == Compiled::Kind::kFailed) return;
  const std::string body = encode(compiled);
  write_file_atomically(entry_path(key), content_hash(key + body) + body);
  evict_least_recently_used(entry_path(key).parent_path());
} catch (const Error& error) {
  const std::lock_guard lock(warning_mutex);
  latest_warning = formatted(
      "compiled kernels are not being kept ({}); set XDG_CACHE_HOME to a writable folder", error.what());
}

std::string cache_warning() {
  const std::lock_guard lock(warning_mutex);
  return latest_warning;
}

CubinPtr compile(const Program& program) {
  const Job job = make_job(program);
  const std::string key = job_key(job);
  if (std::optional<Compiled> cached = read_cached(key)) return cubin_of(std::move(*cached));
  Compiled compiled = run_nvrtc(job);
  write_cached(key, compiled);
  return cubin_of(std::move(compiled));
}

bool is_cached(const Program& program) try {
  std::error_code ignored;
  return std::filesystem::exists(entry_path(job_key(make_job(program))), ignored);
} catch (const Error&) {
  return false;
}

}  // namespace tilehound::jit
