#include "evolve/knowledge.hpp"

#include "base/files.hpp"

namespace tilehound::evolve {
namespace {

constexpr const char* kProjectNotes[][2] = {
#include "notes.inc"
};
constexpr size_t kLargestNote = 8 << 20;
constexpr size_t kAllNotes = 64 << 20;

// Text only. Links are not followed, and hidden files and workspaces are left out.
void add_notes(const std::filesystem::path& folder, std::map<std::string, std::string>& files,
               size_t& bytes) {
  std::error_code error;
  for (std::filesystem::recursive_directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    const std::filesystem::path& path = entry->path();
    if (path.filename().string().starts_with('.') || std::filesystem::exists(path / "workspace.json")) {
      entry.disable_recursion_pending();
      continue;
    }
    if (entry->is_symlink() || !entry->is_regular_file()) continue;
    if (entry->file_size() > kLargestNote || bytes + entry->file_size() > kAllNotes) continue;
    std::string text = read_file(path);
    if (text.find('\0') != std::string::npos) continue;
    bytes += text.size();
    files.emplace(std::string(kNotesFolder) + (folder.filename() / path.lexically_relative(folder)).string(),
                  std::move(text));
  }
}

}  // namespace

std::map<std::string, std::string> readable_files(const Workspace& workspace) {
  std::map<std::string, std::string> files = workspace.working_copy();
  files.insert(jit::embedded_files().begin(), jit::embedded_files().end());
  for (const auto& [name, text] : kProjectNotes) files.emplace(std::string(kNotesFolder) + name, text);
  size_t bytes = 0;
  for (const std::string& folder : workspace.task().notes) add_notes(folder, files, bytes);
  return files;
}

}  // namespace tilehound::evolve
