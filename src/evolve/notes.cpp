#include "evolve/notes.hpp"

#include <set>

#include "base/error.hpp"
#include "base/files.hpp"
#include "base/hash.hpp"
#include "evolve/workspace.hpp"
#include "sources/input.hpp"

namespace tilehound::evolve {
namespace {

namespace fs = std::filesystem;

constexpr const char* kProjectNotes[][2] = {
#include "notes.inc"
};
constexpr size_t kAllNotes = 64 << 20;

// It exists if this user named these folders for these problems.
fs::path consent_file(const Task& task) {
  return cache_folder() / "notes" / content_hash(json_text(Json::array({task.problems, task.notes})));
}

std::string note_text(const fs::path& file, size_t room) {
  sources::Input input(file);
  if (input.peek().starts_with("%PDF-")) fail(Cause::kBadInput, "it is a PDF; convert it, as with pdftotext");
  std::string text;
  for (std::string_view piece = input.peek(); !piece.empty(); piece = input.peek()) {
    if (piece.find('\0') != std::string::npos) fail(Cause::kBadInput, "it is not text in UTF-8 or UTF-16");
    if (text.append(piece).size() > room)
      fail(Cause::kBadInput, "with it, the notes would exceed {} MiB", kAllNotes >> 20);
    input.skip(piece.size());
  }
  if (input.cut_short()) fail(Cause::kBadInput, "its gzip data is cut short");
  return text;
}

void add_notes(const fs::path& path, const std::string& name, Notes& notes, size_t& room) {
  const auto leave_out = [&](std::string_view cause) {
    notes.left_out.push_back(formatted("the notes leave out {}: {}", path.string(), cause));
  };
  try {
    if (fs::is_symlink(path)) return leave_out("it is a link");
    if (fs::is_regular_file(path)) {
      std::string text = note_text(path, room);
      room -= text.size();
      notes.files.emplace(name, std::move(text));
      return;
    }
    if (is_workspace(path)) return leave_out("it is a workspace, with held-out problems");
    for (const fs::path& entry : std::set<fs::path>(fs::directory_iterator(path), {})) {
      const std::string last = entry.filename();
      if (!last.starts_with('.')) add_notes(entry, name + "/" + last, notes, room);
    }
  } catch (const fs::filesystem_error& error) {
    leave_out(error.code().message());
  } catch (const Error& error) {
    leave_out(error.what());
  }
}

}  // namespace

void name_notes(Task& task, const std::vector<std::string>& folders) {
  task.notes.clear();
  for (const std::string& folder : folders) task.notes.push_back(fs::canonical(folder));
  if (!folders.empty()) write_file_atomically(consent_file(task), join(task.notes, "\n") + "\n");
}

std::vector<std::string> notes_on(std::string_view operation) {
  std::vector<std::string> paths;
  for (const auto& [name, text] : kProjectNotes) {
    const auto has = [page = std::string_view(text)](const std::string& part) {
      return page.find(part) != page.npos;
    };
    const auto has_problem = [&](char before) { return has(formatted("{}{}:", before, operation)); };
    if (has(formatted("kernels/{}/", operation)) || has_problem('`') || has_problem(' '))
      paths.push_back(std::string(kNotesFolder) + name);
  }
  return paths;
}

Notes read_notes(const Task& task) {
  Notes notes;
  for (const auto& [name, text] : kProjectNotes) notes.files.emplace(std::string(kNotesFolder) + name, text);
  if (!task.notes.empty() && !fs::exists(consent_file(task))) {
    notes.left_out = {
        formatted("the notes leave out {}, which you have not named on this host; `evolve notes "
                  "DIR...` lets the agent, and so its provider, read folders",
                  join(task.notes, " and "))};
    return notes;
  }
  size_t room = kAllNotes;
  std::set<std::string> names;
  for (const std::string& folder : task.notes) {
    std::string name = std::string(kNotesFolder) + fs::path(folder).filename().string();
    while (!names.insert(name).second) name += '_';
    add_notes(folder, name, notes, room);
  }
  return notes;
}

}  // namespace tilehound::evolve
