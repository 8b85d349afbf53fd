#include "evolve/containment.hpp"

#include <fcntl.h>
#include <sys/file.h>

#include <algorithm>
#include <cctype>

#include "base/error.hpp"
#include "evolve/records.hpp"

namespace tilehound::evolve {
namespace {

constexpr size_t kLargestSource = 256 << 10;
constexpr size_t kLargestManifest = 32 << 10;
constexpr size_t kMostFiles = 64;
constexpr size_t kLongestPath = 200;

bool is_plain_text(std::string_view text) {
  const auto is_control = [](unsigned char c) { return c < ' ' && c != '\n' && c != '\t'; };
  return std::ranges::none_of(text, is_control) && Json::parse(json_text(text)).get<std::string>() == text;
}

}  // namespace

void require_plain_path(std::string_view path) {
  const auto is_plain = [](std::string_view part) {
    return !part.empty() && !part.starts_with('.') && std::ranges::all_of(part, [](unsigned char c) {
      return std::isalnum(c) != 0 || c == '_' || c == '-' || c == '.';
    });
  };
  if (path.size() > kLongestPath || !std::ranges::all_of(split(path, '/'), is_plain)) {
    fail(Cause::kBadInput,
         "the path \"{}\" is outside the workspace, or not plain; use a name such as kernel.cuh",
         path.substr(0, kLongestPath));
  }
}

void require_family_file(const std::string& path, std::string_view text) {
  require_plain_path(path);
  if (path != kManifestName && !path.ends_with(".cuh") && !path.ends_with(".h")) {
    fail(Cause::kBadInput, "the path is {}; a family has only {} and .cuh and .h files", path, kManifestName);
  }
  // So that no folder can take a file's name.
  if (path.find('/', path.find('.')) != std::string::npos) {
    fail(Cause::kBadInput, "the path is {}; a folder's name may have no dot", path);
  }
  if (const size_t largest = path == kManifestName ? kLargestManifest : kLargestSource;
      text.size() > largest) {
    fail(Cause::kBadInput, "{} is larger than {} KiB", path, largest >> 10);
  }
  if (!is_plain_text(text)) {
    fail(Cause::kBadInput, "{} must be UTF-8 text with Unix line ends, and no control characters", path);
  }
}

Family contained_family(const FamilyFiles& files) {
  if (files.size() > kMostFiles) fail(Cause::kBadInput, "a family has at most {} files", kMostFiles);
  for (const auto& [path, text] : files) require_family_file(path, text);
  try {
    return make_family(files);
  } catch (const Error& error) {
    fail(Cause::kBadInput, "{}: {}", kManifestName, error.what());
  }
}

FolderLock::FolderLock(const std::filesystem::path& folder) : OpenFile(folder, O_RDONLY | O_DIRECTORY) {
  if (get() >= 0) flock(get(), LOCK_EX);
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
