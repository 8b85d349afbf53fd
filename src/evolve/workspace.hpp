// A folder with a task, a working copy of the family, and its lineage:
//
//   workspace.json   the task
//   family/          the working copy
//   checked-out      the try that it was edited from
//   tries/N.json     each try, with the files in which it differs from the first version
//   last-try         the highest number given out, so that the loss of that record shows too
//   held-out/N.json  a version's first exam; N-2.json is its second
//   lineage.git      the versions, as commits
//   run.json, transcript.jsonl, unscored/   the built-in agent's
//
// Each record is written atomically, and git's history is derived from them, so a crash loses nothing.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <vector>

#include "evolve/containment.hpp"
#include "evolve/records.hpp"

namespace tilehound::evolve {

constexpr const char* kRunFile = "run.json";
constexpr const char* kTranscriptFile = "transcript.jsonl";

using Warn = std::function<void(std::string_view)>;

bool is_workspace(const std::filesystem::path& folder);

// Holds the folder's lock, so one should live for a single step.
class Workspace {
 public:
  // All or nothing. The folder must be new or empty. The family takes the task's name.
  static void create(const std::filesystem::path& folder, const Task& task, FamilyFiles files);

  // Throws Cause::kBadInput if it is no workspace, or has a link. `warn` learns of missing records.
  explicit Workspace(const std::filesystem::path& folder, const Warn& warn = nullptr);

  const Task& task() const { return task_; }
  void set_notes(std::vector<std::string> folders);

  const std::vector<Try>& tries() const { return tries_; }
  // Throws Cause::kBadInput if there is none, or its record is missing.
  const Try& find_try(int64_t id) const;
  // To compare with: a try's files, or the first version's if its record is missing.
  const FamilyFiles& files_or_first(int id) const;
  const Try& best() const;

  FamilyFiles working_copy() const;
  void set_working_copy(const FamilyFiles& files) const;
  // The try that the working copy was last equal to.
  int checked_out() const;
  void check_out(const Try& tried) const;
  // Copies the working copy to a folder under unscored/, unless it is a try.
  std::optional<std::filesystem::path> set_aside_unscored_edits() const;

  // Returns its id. The working copy counts as edited from it from now on.
  int add_try(Try tried);
  void request_profile(int id, int problem);

  // What waits for a GPU.
  Batch batch(const std::optional<Exam>& exam = std::nullopt) const;
  bool owns(const Batch& batch) const;
  // Takes a batch's scores, and makes its winner a version. Returns the tries that got a score or profile.
  // Taking it again changes nothing.
  std::vector<int> take_scores(const Batch& batch);

  std::vector<Score> exams_of(const Try& version) const;  // The oldest first.

  // Brings lineage.git up to date. Says why that failed, as where there is no git; empty if it did not.
  std::string mirror_to_git() const;

 private:
  Try load(int id) const;
  void store(Try tried) const;

  std::filesystem::path folder_;
  FolderLock lock_;
  Task task_;
  std::vector<Try> tries_;  // By id.
};

// `files`, with another name in the manifest.
FamilyFiles renamed(FamilyFiles files, const std::string& name);

void write_family_files(const std::filesystem::path& folder, const FamilyFiles& files);

}  // namespace tilehound::evolve
