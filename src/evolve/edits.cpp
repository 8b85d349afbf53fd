#include "evolve/edits.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "evolve/containment.hpp"
#include "evolve/external.hpp"

namespace tilehound::evolve {
namespace {

constexpr std::string_view kSearchMark = "<<<<<<< SEARCH";
constexpr std::string_view kDividerMark = "=======";
constexpr std::string_view kReplaceMark = ">>>>>>> REPLACE";
constexpr size_t kContextLines = 2;

using Lines = std::vector<std::string_view>;

// Each with its line end.
Lines lines_of(std::string_view text) {
  Lines lines;
  while (!text.empty()) {
    lines.push_back(text.substr(0, std::min(text.find('\n'), text.size() - 1) + 1));
    text.remove_prefix(lines.back().size());
  }
  return lines;
}

std::string_view stripped(std::string_view text, std::string_view characters) {
  text.remove_prefix(std::min(text.find_first_not_of(characters), text.size()));
  return text.substr(0, text.find_last_not_of(characters) + 1);
}

const std::string* text_in(const FamilyFiles& files, const std::string& path) {
  if (const auto own = files.find(path); own != files.end()) return &own->second;
  const auto builtin = jit::embedded_files().find(path);
  return builtin == jit::embedded_files().end() ? nullptr : &builtin->second;
}

struct Change {
  std::string path;
  std::string before;
  std::string after;
};

// A file that is gone gives way to the built-in header, or else counts as empty.
std::vector<Change> changed_files(const FamilyFiles& from, const FamilyFiles& to) {
  FamilyFiles all = from;
  all.insert(to.begin(), to.end());
  std::vector<Change> changes;
  for (const auto& [path, text] : all) {
    const std::string* before = text_in(from, path);
    const std::string* after = text_in(to, path);
    Change change{path, before != nullptr ? *before : "", after != nullptr ? *after : ""};
    if (change.before != change.after) changes.push_back(std::move(change));
  }
  return changes;
}

// Without the two lines that name the files.
std::string unified_diff(const Change& change, size_t context) {
  constexpr int kFilesDiffer = 1;
  const ScratchFolder scratch;
  const std::string text =
      output_of({"diff", "-a", "-U", std::to_string(context), "-", scratch.write("after", change.after)},
                change.before, kFilesDiffer);
  return text.substr(text.find("\n@@") + 1);
}

// One for each hunk.
std::vector<Edit> edits_of(const Change& change, size_t context) {
  std::vector<Edit> edits;
  const std::string hunks = unified_diff(change, context);
  const Lines lines = lines_of(hunks);
  for (size_t i = 0; i < lines.size(); ++i) {
    const char sign = lines[i][0];
    std::string_view text = lines[i].substr(1);
    if (i + 1 < lines.size() && lines[i + 1].starts_with('\\'))
      text.remove_suffix(1);  // "\ No newline at end"
    if (sign == '@') edits.push_back({change.path});
    if (sign == ' ' || sign == '-') edits.back().before += text;
    if (sign == ' ' || sign == '+') edits.back().after += text;
  }
  return edits;
}

// Says why it does not fit; empty if it did.
std::string apply_to(std::string& text, const Edit& edit) {
  if (edit.before.empty() && !text.empty()) return "the file exists, so the text to replace may not be empty";
  // An edit that was written as a block has a line end, even where the file's last line lacks one.
  if (text.find(edit.before) == std::string::npos && !text.ends_with('\n')) text += '\n';
  const size_t at = text.find(edit.before);
  // Or it ends within a line of the file.
  if (at == std::string::npos && edit.before.ends_with('\n') && !edit.before.ends_with("\n\n") &&
      edit.after.ends_with('\n')) {
    const auto unended = [](const std::string& block) { return block.substr(0, block.size() - 1); };
    return apply_to(text, {edit.path, unended(edit.before), unended(edit.after)});
  }
  if (at == std::string::npos)
    return "the text to replace is not in the file; it must match exactly, blanks included";
  if (text.find(edit.before, at + 1) != std::string::npos) {
    return "the text to replace occurs more than once; add lines around it";
  }
  text.replace(at, edit.before.size(), edit.after);
  return "";
}

}  // namespace

std::vector<Edit> parse_edits(std::string_view text) {
  std::vector<Edit> edits;
  std::string path;
  std::string* side = nullptr;
  for (const std::string_view line : lines_of(text)) {
    const std::string_view bare = stripped(line, " \t\r\n");
    if (side == nullptr && bare == kSearchMark) {
      if (path.empty()) fail(Cause::kBadInput, "the line before {} must be a file's path", kSearchMark);
      side = &edits.emplace_back(Edit{path}).before;
    } else if (side == nullptr) {
      if (!bare.empty() && !bare.starts_with("```")) path = stripped(bare, " `*:#");
    } else if (bare == kDividerMark && side == &edits.back().before) {
      side = &edits.back().after;
    } else if (bare == kReplaceMark && side == &edits.back().after) {
      side = nullptr;
    } else {
      *side += line;
    }
  }
  if (side != nullptr) fail(Cause::kBadInput, "the last edit lacks its {} or {}", kDividerMark, kReplaceMark);
  return edits;
}

std::string to_string(const std::vector<Edit>& edits) {
  const auto ended = [](const std::string& text) {
    return text.empty() || text.ends_with('\n') ? text : text + "\n";
  };
  std::string text;
  for (const auto& [path, before, after] : edits) {
    text += formatted("{}\n{}\n{}{}\n{}{}\n", path, kSearchMark, ended(before), kDividerMark, ended(after),
                      kReplaceMark);
  }
  return text;
}

FamilyFiles with_edits(FamilyFiles files, const std::vector<Edit>& edits) {
  for (size_t i = 0; i < edits.size(); ++i) {
    const Edit& edit = edits[i];
    require_plain_path(edit.path);
    const std::string* old = text_in(files, edit.path);
    std::string text = old != nullptr ? *old : "";
    if (const std::string misfit = apply_to(text, edit); !misfit.empty()) {
      fail(Cause::kBadInput, "edit {} of {}, in {}: {}", i + 1, edits.size(), edit.path,
           old != nullptr ? misfit : "there is no such file");
    }
    require_family_file(edit.path, text);
    files[edit.path] = std::move(text);
  }
  return files;
}

std::vector<Edit> edits_between(const FamilyFiles& from, const FamilyFiles& to) {
  std::vector<Edit> all;
  for (const Change& change : changed_files(from, to)) {
    // Until each edit's text occurs once. At worst, that is the whole file.
    for (size_t context = kContextLines;; context *= 2) {
      const std::vector<Edit> edits = edits_of(change, context);
      std::string text = change.before;
      if (!std::ranges::all_of(edits, [&](const Edit& edit) { return apply_to(text, edit).empty(); }))
        continue;
      all.insert(all.end(), edits.begin(), edits.end());
      break;
    }
  }
  return all;
}

std::vector<std::string> merge_into(FamilyFiles& files, const FamilyFiles& from, const FamilyFiles& to) {
  constexpr int kConflicts = 1;
  std::vector<std::string> conflicts;
  for (const Change& change : changed_files(from, to)) {
    const std::string* own = text_in(files, change.path);
    const ScratchFolder scratch;
    std::string text =
        output_of({"diff3", "-a", "-m", "-E", "-L", "working copy", "-L", "", "-L", "merged",
                   scratch.write("own", own != nullptr ? *own : ""), scratch.write("before", change.before),
                   scratch.write("after", change.after)},
                  "", kConflicts);
    require_family_file(change.path, text);
    if (text.find("<<<<<<< working copy") != std::string::npos) conflicts.push_back(change.path);
    files[change.path] = std::move(text);
  }
  return conflicts;
}

std::string difference(const FamilyFiles& from, const FamilyFiles& to) {
  std::string text;
  for (const Change& change : changed_files(from, to)) {
    const std::string hunks = unified_diff(change, kContextLines);
    for (const std::string_view line : lines_of(hunks))
      text += line.starts_with('@') ? formatted("@@ {}\n", change.path) : line;
  }
  return text;
}

}  // namespace tilehound::evolve
