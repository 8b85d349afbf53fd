// A folder with a task, a working copy of the family, and its lineage:
//
//   workspace.json   the task
//   family/          the working copy
//   tries/N.json     each try, with the files in which it differs from the first version
//   held-out/N.json  the exams
//   lineage.git      the versions, as commits
//
// Each record is written atomically, and git's history is derived from them, so a crash loses nothing.
#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include "evolve/records.hpp"

namespace tilehound::evolve {

// Holds the folder's lock, so one should live for a single step.
class Workspace {
 public:
  // The folder must be new or empty. The family takes the task's name.
  static void create(const std::filesystem::path& folder, const Task& task, FamilyFiles files);

  // Throws Cause::kBadInput if it is no workspace.
  explicit Workspace(const std::filesystem::path& folder);

  const std::filesystem::path& folder() const { return folder_; }
  const Task& task() const { return task_; }
  const std::vector<Try>& tries() const { return tries_; }
  const Try& find_try(int64_t id) const;
  const Try& best() const;

  FamilyFiles working_copy() const;
  void set_working_copy(const FamilyFiles& files) const;
  // The try that the working copy was last equal to.
  const Try& checked_out() const;
  void check_out(const Try& tried) const;

  // Returns its id. The working copy counts as edited from it from now on.
  int add_try(Try tried);
  void request_profile(int id, int problem);

  // What waits for a GPU.
  Batch batch(const std::optional<Exam>& exam = std::nullopt) const;
  bool owns(const Batch& batch) const;
  // Takes a batch's scores, and makes its champion a version. Returns the tries that got a score or profile.
  // Taking it again changes nothing.
  std::vector<int> take_scores(const Batch& batch);

  std::optional<Score> exam_of(const Try& version) const;

  // Brings lineage.git up to date. Says why that failed, as where there is no git; empty if it did not.
  std::string mirror_to_git() const;

 private:
  class Lock {
   public:
    explicit Lock(const std::filesystem::path& folder);
    Lock(const Lock&) = delete;
    Lock& operator=(const Lock&) = delete;
    ~Lock();

   private:
    int descriptor_;
  };

  void store(Try tried) const;

  std::filesystem::path folder_;
  Lock lock_;
  Task task_;
  std::vector<Try> tries_;  // By id.
};

// `files`, with another name in the manifest.
FamilyFiles renamed(FamilyFiles files, const std::string& name);

void write_family_files(const std::filesystem::path& folder, const FamilyFiles& files);

}  // namespace tilehound::evolve
