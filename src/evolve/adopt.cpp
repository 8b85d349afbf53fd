#include "evolve/adopt.hpp"

#include <set>

#include "base/error.hpp"
#include "base/files.hpp"
#include "evolve/containment.hpp"
#include "evolve/digest.hpp"
#include "evolve/workspace.hpp"
#include "ops/result.hpp"

namespace tilehound::evolve {
namespace {

// Not every file system can exchange two folders. So a family that is being replaced goes by this prefix
// until its successor is in place, and is put back if a crash came between.
constexpr std::string_view kReplaced = ".replaced-";

// The caller holds the lock.
void restore_replaced_families() {
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator(adopted_folder(), ignored)) {
    const std::string name = entry.path().filename();
    if (!name.starts_with(kReplaced)) continue;
    const std::filesystem::path home = adopted_folder() / name.substr(kReplaced.size());
    if (!std::filesystem::exists(home)) std::filesystem::rename(entry.path(), home, ignored);
  }
}

// The last exam decides, but a wrong result in any of them stands.
void require_passed_exam(const Workspace& workspace, const Try& version) {
  const std::vector<Score> exams = workspace.exams_of(version);
  if (exams.empty()) {
    fail(Cause::kUnavailable,
         "try {} has not met the held-out problems; adopt it where there is a GPU, or score a batch that "
         "`evolve batch --held-out` made",
         version.id);
  }
  for (const Score& exam : exams) {
    if (&exam == &exams.back() ? is_gain(exam, workspace.task())
                               : !exam.refusal.starts_with(to_string(Outcome::kWrong)))
      continue;
    fail(Cause::kUnavailable, "try {} is not adopted: on the held-out problems it is {}", version.id,
         exam.refusal.empty() ? "not faster beyond the noise: " + gain_text(exam) : exam.refusal);
  }
}

}  // namespace

std::filesystem::path adopted_folder() {
  const std::filesystem::path named = environment("TILEHOUND_FAMILIES");
  return named.empty() ? cache_folder() / "families" : named;
}

std::vector<const Family*> load_adopted_families(const std::function<void(std::string_view)>& warn) {
  const FolderLock lock(adopted_folder());
  restore_replaced_families();
  std::set<std::filesystem::path> folders;
  std::error_code missing;
  for (const auto& entry : std::filesystem::directory_iterator(adopted_folder(), missing)) {
    if (entry.is_directory() && !entry.path().filename().string().starts_with('.'))
      folders.insert(entry.path());
  }
  std::vector<const Family*> families;
  for (const std::filesystem::path& folder : folders) {
    try {
      families.push_back(&load_family(folder));
    } catch (const Error& error) {
      warn(formatted("an adopted family is left out: {}", error.what()));
    }
  }
  return families;
}

std::filesystem::path adopt(const Workspace& workspace, const Try& version) {
  require_passed_exam(workspace, version);
  const std::string& name = workspace.task().name;
  const FamilyFiles files = renamed(version.files, name);
  contained_family(files);

  std::filesystem::create_directories(adopted_folder());
  const FolderLock lock(adopted_folder());
  restore_replaced_families();
  std::filesystem::path folder = adopted_folder() / name;
  const std::filesystem::path draft = adopted_folder() / ("." + name);
  const std::filesystem::path replaced = adopted_folder() / (std::string(kReplaced) + name);
  if (std::filesystem::exists(folder) && !std::filesystem::exists(folder / kManifestName)) {
    fail(Cause::kStorage, "{} is in the way, and is no family", folder.string());
  }
  for (const std::filesystem::path& litter : {draft, replaced}) std::filesystem::remove_all(litter);
  write_family_files(draft, files);
  if (std::filesystem::exists(folder)) std::filesystem::rename(folder, replaced);
  std::filesystem::rename(draft, folder);
  // By another name, so that a part of it can never be put back.
  if (std::filesystem::exists(replaced)) std::filesystem::rename(replaced, draft);
  std::filesystem::remove_all(draft);
  return folder;
}

}  // namespace tilehound::evolve
