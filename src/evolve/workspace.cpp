#include "evolve/workspace.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <ctime>

#include "base/error.hpp"
#include "base/files.hpp"
#include "evolve/containment.hpp"
#include "evolve/external.hpp"
#include "ops/fields.hpp"

namespace tilehound::evolve {
namespace {

namespace fs = std::filesystem;

constexpr const char* kTaskFile = "workspace.json";
constexpr const char* kWorkingFolder = "family";
constexpr const char* kCheckedOutFile = "checked-out";
// In place of a file's text. No source can have it, since it is a control character.
constexpr const char* kRemoved = "\b";

fs::path numbered(const fs::path& folder, int id) { return folder / formatted("{:04}.json", id); }

std::string git_data(std::string_view bytes) { return formatted("data {}\n{}\n", bytes.size(), bytes); }

// For git fast-import. The same version always makes the same commit.
std::string git_commit(const Try& version) {
  std::string message =
      formatted("{}\n\nVersion {}, from try {}.\n", version.note, *version.version, version.id);
  if (version.id > 0) {
    message += formatted("{:.4f}x the version before it, on {}.\n", version.score->gain, version.score->gpu);
  }
  if (!version.author.empty()) message += formatted("Written by {}.\n", version.author);
  std::erase(message, '\0');
  std::string commit = formatted("commit refs/heads/main\ncommitter tilehound <> {} +0000\n{}deleteall\n",
                                 version.time, git_data(message));
  for (const auto& [path, text] : version.files)
    commit += formatted("M 644 inline {}\n{}", path, git_data(text));
  return commit;
}

}  // namespace

Workspace::Lock::Lock(const fs::path& folder) : descriptor_(open(folder.c_str(), O_RDONLY | O_CLOEXEC)) {
  // Where a file system has no locks, the user must keep to one process at a time.
  if (descriptor_ >= 0) flock(descriptor_, LOCK_EX);
}

Workspace::Lock::~Lock() {
  if (descriptor_ >= 0) close(descriptor_);
}

void Workspace::create(const fs::path& folder, const Task& task, FamilyFiles files) {
  if (fs::exists(folder) && !(fs::is_directory(folder) && fs::is_empty(folder))) {
    fail(Cause::kBadInput, "{} is not empty; name a new folder with --workspace", folder.string());
  }
  files = renamed(std::move(files), task.name);
  contained_family(files);
  write_family_files(folder / kWorkingFolder, files);
  write_record(
      numbered(folder / "tries", 0),
      Try{.note = "Start from " + task.origin, .time = std::time(nullptr), .files = files, .version = 0});
  write_file_atomically(folder / ".gitignore", "/lineage.git/\n");
  write_record(folder / kTaskFile, task);
}

Workspace::Workspace(const fs::path& folder) : folder_(folder), lock_(folder) {
  if (!fs::exists(folder / kTaskFile)) {
    fail(Cause::kBadInput, "{} is not a workspace; name one with --workspace, or make one with `evolve init`",
         folder.string());
  }
  task_ = read_record<Task>(folder / kTaskFile);
  for (int id = 0; id == 0 || fs::exists(numbered(folder / "tries", id)); ++id) {
    Try tried = read_record<Try>(numbered(folder / "tries", id));
    const bool lacks_score = id > 0 && tried.version && !tried.score;
    if (tried.id != id || tried.parent < 0 || tried.parent > id || (id == 0 && !tried.version) ||
        lacks_score) {
      fail(Cause::kBadInput, "{} is damaged", numbered(folder / "tries", id).string());
    }
    if (id > 0) tried.files.insert(tries_[0].files.begin(), tries_[0].files.end());
    std::erase_if(tried.files, [](const auto& file) { return file.second == kRemoved; });
    for (const auto& [path, text] : tried.files) require_plain_path(path);
    tries_.push_back(std::move(tried));
  }
}

const Try& Workspace::find_try(int64_t id) const {
  if (id < 0 || id >= std::ssize(tries_))
    fail(Cause::kBadInput, "there is no try {}; the last is {}", id, tries_.size() - 1);
  return tries_[id];
}

const Try& Workspace::best() const { return *std::ranges::max_element(tries_, {}, &Try::version); }

FamilyFiles Workspace::working_copy() const {
  for (const auto& entry : fs::recursive_directory_iterator(folder_ / kWorkingFolder)) {
    if (entry.is_symlink() && !entry.path().filename().string().starts_with('.')) {
      fail(Cause::kBadInput, "{} is a link, which may lead outside the workspace", entry.path().string());
    }
  }
  FamilyFiles files = read_family_files(folder_ / kWorkingFolder);
  for (const auto& [path, text] : files) require_plain_path(path);
  return files;
}

void Workspace::set_working_copy(const FamilyFiles& files) const {
  FamilyFiles changed = files;
  for (const auto& [path, text] : working_copy()) {
    if (!files.contains(path)) {
      fs::remove(folder_ / kWorkingFolder / path);
    } else if (files.at(path) == text) {
      changed.erase(path);
    }
  }
  write_family_files(folder_ / kWorkingFolder, changed);
}

const Try& Workspace::checked_out() const {
  if (!fs::exists(folder_ / kCheckedOutFile)) return tries_[0];
  const std::string text = read_file(folder_ / kCheckedOutFile);
  return find_try(parse_number<int>(kCheckedOutFile, text.substr(0, text.find_first_of("\r\n"))));
}

void Workspace::check_out(const Try& tried) const {
  set_working_copy(tried.files);
  write_file_atomically(folder_ / kCheckedOutFile, formatted("{}\n", tried.id));
}

void Workspace::store(Try tried) const {
  if (tried.id > 0) {
    for (const auto& [path, text] : tries_[0].files) {
      const auto [file, was_removed] = tried.files.emplace(path, kRemoved);
      if (file->second == text) tried.files.erase(file);
    }
  }
  write_record(numbered(folder_ / "tries", tried.id), tried);
}

int Workspace::add_try(Try tried) {
  tried.id = static_cast<int>(tries_.size());
  tried.parent = checked_out().id;
  tried.time = std::time(nullptr);
  store(tried);
  write_file_atomically(folder_ / kCheckedOutFile, formatted("{}\n", tried.id));
  return tries_.emplace_back(std::move(tried)).id;
}

void Workspace::request_profile(int id, int problem) {
  tries_.at(id).profiled_problem = problem;
  tries_[id].profile.clear();
  store(tries_[id]);
}

Batch Workspace::batch(const std::optional<Exam>& exam) const {
  Batch batch{.task = task_, .best = best().id, .exam = exam};
  batch.task.notes.clear();
  if (!exam) batch.task.held_out.clear();
  for (const Try& tried : tries_) {
    const bool waits = !tried.score || (tried.profiled_problem && tried.profile.empty());
    if (waits || tried.id == 0 || tried.id == batch.best || (exam && exam->examinee == tried.id)) {
      batch.tries.push_back(tried);
    }
  }
  return batch;
}

bool Workspace::owns(const Batch& batch) const {
  const auto is_own = [&](const Try& sent) {
    return sent.id >= 0 && sent.id < std::ssize(tries_) && tries_[sent.id].files == sent.files;
  };
  return batch.task.problems == task_.problems && batch.task.objective == task_.objective &&
         (!batch.exam || batch.task.held_out == task_.held_out) && std::ranges::all_of(batch.tries, is_own);
}

std::vector<int> Workspace::take_scores(const Batch& batch) {
  if (!owns(batch))
    fail(Cause::kBadInput, "these scores are for another workspace than {}", folder_.string());

  const bool is_current = batch.best == best().id;
  const Try* champion = champion_of(batch);
  std::vector<int> news;
  for (const Try& sent : batch.tries) {
    Try& own = tries_[sent.id];
    const bool has_new_profile =
        own.profile.empty() && !sent.profile.empty() && own.profiled_problem == sent.profiled_problem;
    // A try that beat an earlier version has yet to meet the best one.
    const bool has_new_score = !own.score && sent.score && (is_current || !is_gain(*sent.score, task_));
    if (has_new_profile) own.profile = sent.profile;
    if (has_new_score && &sent == champion) own.version = *best().version + 1;
    // Scoring may find better knobs for the versions that it measures against.
    const bool is_retuned = is_current && sent.version && sent.score;
    if (has_new_score || is_retuned) own.score = sent.score;
    if (has_new_profile || has_new_score) news.push_back(own.id);
    // The champion goes last: until then, the batch can be taken again.
    if ((has_new_profile || has_new_score || is_retuned) && &sent != champion) store(own);
  }
  if (champion != nullptr) store(tries_[champion->id]);
  if (batch.exam && batch.exam->score && batch.exam->examinee) {
    write_record(numbered(folder_ / "held-out", find_try(*batch.exam->examinee).id), *batch.exam->score);
  }
  if (champion != nullptr) mirror_to_git();
  return news;
}

std::optional<Score> Workspace::exam_of(const Try& version) const {
  const fs::path file = numbered(folder_ / "held-out", version.id);
  return fs::exists(file) ? std::optional(read_record<Score>(file)) : std::nullopt;
}

std::string Workspace::mirror_to_git() const try {
  std::vector<const Try*> versions;
  for (const Try& tried : tries_) {
    if (tried.version) versions.push_back(&tried);
  }
  std::ranges::sort(versions, {}, &Try::version);
  std::string stream = "reset refs/heads/main\n";
  for (const Try* version : versions) stream += git_commit(*version);

  // This process has the workspace's lock, so git's own are left from a crash.
  const fs::path repository = fs::absolute(folder_ / "lineage.git");
  for (const char* lock : {"HEAD.lock", "config.lock", "refs/heads/main.lock"}) {
    std::error_code ignored;
    fs::remove(repository / lock, ignored);
  }
  const std::string where = "--git-dir=" + repository.string();
  output_of({"git", where, "init", "--quiet", "--bare", "--template=", "--initial-branch=main"});
  output_of({"git", where, "fast-import", "--quiet", "--force"}, stream);
  return "";
} catch (const Error& error) {
  return error.what();
}

FamilyFiles renamed(FamilyFiles files, const std::string& name) {
  std::string& text = files.at(std::string(kManifestName));
  const Json wanted = [&] {
    Json manifest = Json::parse(text);
    manifest["name"] = name;
    return manifest;
  }();
  // In place, which keeps the manifest's layout, unless its name is written in some unusual way.
  const std::string old = "\"name\": " + Json::parse(text).at("name").dump();
  if (const size_t at = text.find(old); at != std::string::npos)
    text.replace(at, old.size(), "\"name\": " + json_text(name));
  if (Json::parse(text) != wanted) text = json_text(wanted, 2) + "\n";
  return files;
}

void write_family_files(const fs::path& folder, const FamilyFiles& files) {
  for (const auto& [path, text] : files) {
    require_plain_path(path);
    write_file_atomically(folder / path, text);
  }
}

}  // namespace tilehound::evolve
