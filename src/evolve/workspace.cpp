#include "evolve/workspace.hpp"

#include <algorithm>
#include <ctime>
#include <set>

#include "base/error.hpp"
#include "base/files.hpp"
#include "base/hash.hpp"
#include "evolve/containment.hpp"
#include "evolve/external.hpp"
#include "ops/fields.hpp"

namespace tilehound::evolve {
namespace {

namespace fs = std::filesystem;

constexpr const char* kTaskFile = "workspace.json";
constexpr const char* kWorkingFolder = "family";
constexpr const char* kCheckedOutFile = "checked-out";
constexpr const char* kTriesFolder = "tries";
constexpr const char* kLastTryFile = "last-try";
constexpr const char* kExamsFolder = "held-out";
constexpr const char* kRepository = "lineage.git";
constexpr const char* kUnscoredFolder = "unscored";
constexpr const char* kDraftFolder = ".tilehound-init";
constexpr int kMostTries = 1'000'000;
// In place of a file's text. No source can have it, since it is a control character.
constexpr const char* kRemoved = "\b";

fs::path try_file(int id) { return formatted("{}/{:04}.json", kTriesFolder, id); }

fs::path exam_file(int id, size_t earlier) {
  return formatted("{}/{:04}{}.json", kExamsFolder, id, earlier == 0 ? "" : formatted("-{}", earlier + 1));
}

int try_number(const fs::path& file, std::string_view digits) {
  const int id = parse_number<int>(file.string(), digits);
  if (id < 0 || id > kMostTries)
    fail(Cause::kBadInput, "{} is damaged: no try is number {}", file.string(), id);
  return id;
}

// 0 if there is no such file.
int try_named_in(const fs::path& file) {
  const std::string text = fs::exists(file) ? read_file(file) : "0";
  return try_number(file, text.substr(0, text.find_first_of("\r\n")));
}

// The highest that has left any trace.
int last_try_in(const fs::path& folder) {
  int last = std::max(try_named_in(folder / kLastTryFile), try_named_in(folder / kCheckedOutFile));
  for (const char* records : {kTriesFolder, kExamsFolder}) {
    std::error_code absent;
    for (const auto& entry : fs::directory_iterator(folder / records, absent)) {
      const std::string name = entry.path().filename();
      const std::string digits = name.substr(0, name.find_first_not_of("0123456789"));
      if (digits.size() >= 4 && name == digits + ".json")
        last = std::max(last, try_number(entry.path(), digits));
    }
  }
  return last;
}

// A new workspace is drafted inside its folder, which may be the current one or a mount point and so cannot
// be replaced. It exists once the draft has its task; after a crash, whoever comes next moves the rest.
void publish_draft(const fs::path& folder) {
  const fs::path draft = folder / kDraftFolder;
  require_plain_files(draft);
  if (is_workspace(folder) || !is_workspace(draft)) return;
  for (const char* name : {kWorkingFolder, kTriesFolder, ".gitignore", kTaskFile}) {
    if (fs::exists(draft / name)) fs::rename(draft / name, folder / name);
  }
  fs::remove_all(draft);
}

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

bool is_workspace(const fs::path& folder) { return fs::exists(folder / kTaskFile); }

void Workspace::create(const fs::path& folder, const Task& task, FamilyFiles files) {
  files = renamed(std::move(files), task.name);
  contained_family(files);
  if (!fs::exists(folder)) fs::create_directories(folder);
  const FolderLock lock(folder);
  publish_draft(folder);
  const fs::path draft = folder / kDraftFolder;
  if (fs::is_directory(folder)) fs::remove_all(draft);
  if (!fs::is_directory(folder) || !fs::is_empty(folder))
    fail(Cause::kBadInput, "{} is not empty; name a new folder with --workspace", folder.string());

  write_family_files(draft / kWorkingFolder, files);
  write_record(
      draft / try_file(0),
      Try{.note = "Start from " + task.origin, .time = std::time(nullptr), .files = files, .version = 0});
  write_file_atomically(draft / ".gitignore", formatted("/{}/\n", kRepository));
  write_record(draft / kTaskFile, task);
  publish_draft(folder);
}

Workspace::Workspace(const fs::path& folder, const Warn& warn) : folder_(folder), lock_(folder) {
  publish_draft(folder);
  if (!is_workspace(folder)) {
    fail(Cause::kBadInput, "{} is not a workspace; name one with --workspace, or make one with `evolve init`",
         folder.string());
  }
  // The working copy is checked when it is used.
  for (const char* name : {kTaskFile, kCheckedOutFile, kTriesFolder, kLastTryFile, kExamsFolder, kRepository,
                           kRunFile, kTranscriptFile, kUnscoredFolder}) {
    require_plain_files(folder / name);
  }
  task_ = read_record<Task>(folder / kTaskFile);
  for (int id = 0, last = last_try_in(folder); id <= last; ++id) {
    const Try& tried = tries_.emplace_back(load(id));
    if (tried.missing && warn) warn(tried.score->refusal + "; until it is restored, the lineage has a gap");
  }
}

Try Workspace::load(int id) const {
  const fs::path file = folder_ / try_file(id);
  if (id > 0 && !fs::exists(file))
    return {.id = id, .score = Score{.refusal = try_file(id).string() + " is missing"}, .missing = true};
  Try tried = read_record<Try>(file);
  const bool is_whole = id == 0 ? tried.version.has_value() : !tried.version || tried.score;
  if (tried.id != id || tried.parent < 0 || tried.parent > id || !is_whole)
    fail(Cause::kBadInput, "{} is damaged", file.string());
  if (id > 0) tried.files.insert(tries_[0].files.begin(), tries_[0].files.end());
  std::erase_if(tried.files, [](const auto& each) { return each.second == kRemoved; });
  for (const auto& [path, text] : tried.files) require_plain_path(path);
  return tried;
}

void Workspace::set_notes(std::vector<std::string> folders) {
  task_.notes = std::move(folders);
  write_record(folder_ / kTaskFile, task_);
}

const Try& Workspace::find_try(int64_t id) const {
  if (id < 0 || id >= std::ssize(tries_))
    fail(Cause::kBadInput, "there is no try {}; the last is {}", id, tries_.size() - 1);
  if (tries_[id].missing) throw Error(Cause::kBadInput, tries_[id].score->refusal);
  return tries_[id];
}

const FamilyFiles& Workspace::files_or_first(int id) const {
  return tries_[id >= 0 && id < std::ssize(tries_) && !tries_[id].missing ? id : 0].files;
}

// Two have the same version number if one was made while the other's record was missing.
const Try& Workspace::best() const {
  return *std::ranges::max_element(tries_, {},
                                   [](const Try& each) { return std::pair(each.version, each.id); });
}

FamilyFiles Workspace::working_copy() const {
  const fs::path family = folder_ / kWorkingFolder;
  require_plain_files(family);
  if (!fs::exists(family / kManifestName))
    fail(Cause::kBadInput, "{} has no {}; the tool `checkout` restores it", family.string(), kManifestName);
  FamilyFiles files = read_family_files(family);
  for (const auto& [path, text] : files) require_plain_path(path);
  return files;
}

void Workspace::set_working_copy(const FamilyFiles& files) const {
  const fs::path family = folder_ / kWorkingFolder;
  require_plain_files(family);
  if (!fs::exists(family / kManifestName)) write_family_files(family, files);
  FamilyFiles changed = files;
  for (const auto& [path, text] : working_copy()) {
    if (!files.contains(path)) {
      fs::remove(family / path);
    } else if (files.at(path) == text) {
      changed.erase(path);
    }
  }
  write_family_files(family, changed);
}

int Workspace::checked_out() const { return try_named_in(folder_ / kCheckedOutFile); }

void Workspace::check_out(const Try& tried) const {
  set_working_copy(tried.files);
  write_file_atomically(folder_ / kCheckedOutFile, formatted("{}\n", tried.id));
}

std::optional<fs::path> Workspace::set_aside_unscored_edits() const {
  const FamilyFiles files = working_copy();
  if (std::ranges::count(tries_, files, &Try::files) > 0) return std::nullopt;
  const fs::path copy = folder_ / kUnscoredFolder / content_hash(json_text(files));
  write_family_files(copy, files);
  return copy;
}

void Workspace::store(Try tried) const {
  if (tried.id > 0) {
    for (const auto& [path, text] : tries_[0].files) {
      const auto [file, was_removed] = tried.files.emplace(path, kRemoved);
      if (file->second == text) tried.files.erase(file);
    }
  }
  write_record(folder_ / try_file(tried.id), tried);
}

int Workspace::add_try(Try tried) {
  tried.id = static_cast<int>(tries_.size());
  tried.parent = checked_out();
  tried.time = std::time(nullptr);
  store(tried);
  for (const char* name : {kLastTryFile, kCheckedOutFile})
    write_file_atomically(folder_ / name, formatted("{}\n", tried.id));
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
  for (const Try& sent : batch.tries) {
    if (sent.id > 0 && sent.id < std::ssize(tries_)) find_try(sent.id);  // It may be missing.
  }
  if (!owns(batch))
    fail(Cause::kBadInput, "these scores are for another workspace than {}", folder_.string());

  const bool is_current = batch.best == best().id;
  const Try* winner = winner_of(batch);
  std::vector<int> news;
  for (const Try& sent : batch.tries) {
    Try& own = tries_[sent.id];
    const bool has_new_profile =
        own.profile.empty() && !sent.profile.empty() && own.profiled_problem == sent.profiled_problem;
    // A try that beat an earlier version has yet to meet the best one.
    const bool has_new_score = !own.score && sent.score && (is_current || !is_gain(*sent.score, task_));
    if (has_new_profile) own.profile = sent.profile;
    if (has_new_score && &sent == winner) own.version = *best().version + 1;
    // Scoring may find better knobs for the versions that it measures against.
    const bool is_retuned = is_current && sent.version && sent.score;
    if (has_new_score || is_retuned) own.score = sent.score;
    if (has_new_profile || has_new_score) news.push_back(own.id);
    // The winner goes last: until then, the batch can be taken again.
    if ((has_new_profile || has_new_score || is_retuned) && &sent != winner) store(own);
  }
  if (winner != nullptr) store(tries_[winner->id]);
  if (batch.exam && batch.exam->score && batch.exam->examinee) {
    const std::vector<Score> earlier = exams_of(find_try(*batch.exam->examinee));
    if (std::ranges::count(earlier, *batch.exam->score) == 0)
      write_record(folder_ / exam_file(*batch.exam->examinee, earlier.size()), *batch.exam->score);
  }
  if (winner != nullptr) mirror_to_git();
  return news;
}

std::vector<Score> Workspace::exams_of(const Try& version) const {
  std::vector<Score> exams;
  for (fs::path file; fs::exists(file = folder_ / exam_file(version.id, exams.size()));)
    exams.push_back(read_record<Score>(file));
  return exams;
}

std::string Workspace::mirror_to_git() const try {
  std::vector<const Try*> versions;
  for (const Try& tried : tries_) {
    if (tried.version) versions.push_back(&tried);
  }
  std::ranges::stable_sort(versions, {}, &Try::version);
  std::string stream = "reset refs/heads/main\n";
  for (const Try* version : versions) stream += git_commit(*version);

  // git never runs in lineage.git, whose hooks and settings may be anyone's.
  const ScratchFolder scratch;
  const fs::path fresh = scratch / kRepository;
  const std::string where = "--git-dir=" + fresh.string();
  output_of({"git", where, "init", "--quiet", "--bare", "--template=", "--initial-branch=main"});
  output_of({"git", where, "fast-import", "--quiet"}, stream);
  // In this order, the branch comes after its objects.
  for (const fs::path& file : std::set<fs::path>(fs::recursive_directory_iterator(fresh), {})) {
    const fs::path copy = folder_ / kRepository / file.lexically_relative(fresh);
    if (fs::is_regular_file(file) &&
        (!fs::exists(copy) || (file.filename() == "main" && read_file(copy) != read_file(file))))
      write_file_atomically(copy, read_file(file));
  }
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
