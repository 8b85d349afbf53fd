#include "evolve/adopt.hpp"

#include <set>

#include "base/error.hpp"
#include "base/files.hpp"
#include "evolve/containment.hpp"
#include "evolve/digest.hpp"
#include "evolve/workspace.hpp"

namespace tilehound::evolve {

std::filesystem::path adopted_folder() {
  const std::filesystem::path named = environment("TILEHOUND_FAMILIES");
  return named.empty() ? cache_folder() / "families" : named;
}

std::vector<const Family*> load_adopted_families(const std::function<void(std::string_view)>& warn) {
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
  const std::optional<Score> exam = workspace.exam_of(version);
  if (!exam) {
    fail(Cause::kUnavailable,
         "try {} has not met the held-out problems; adopt it where there is a GPU, or score a batch that "
         "`evolve batch --held-out` made",
         version.id);
  }
  if (!is_gain(*exam, workspace.task())) {
    fail(Cause::kUnavailable, "try {} is not adopted: on the held-out problems it is {}", version.id,
         exam->refusal.empty() ? "not faster beyond the noise: " + gain_text(*exam) : exam->refusal);
  }
  const std::string& name = workspace.task().name;
  const FamilyFiles files = renamed(version.files, name);
  contained_family(files);

  // Written aside, so that no search meets half of one version and half of another.
  std::filesystem::path folder = adopted_folder() / name;
  const std::filesystem::path draft = adopted_folder() / ("." + name);
  if (std::filesystem::exists(folder) && !std::filesystem::exists(folder / kManifestName)) {
    fail(Cause::kStorage, "{} is in the way, and is no family", folder.string());
  }
  std::filesystem::remove_all(draft);
  write_family_files(draft, files);
  std::filesystem::remove_all(folder);
  std::filesystem::rename(draft, folder);
  return folder;
}

}  // namespace tilehound::evolve
