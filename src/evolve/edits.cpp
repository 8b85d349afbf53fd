#include "evolve/edits.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "evolve/containment.hpp"

namespace tilehound::evolve {
namespace {

constexpr std::string_view kSearchMark = "<<<<<<< SEARCH";
constexpr std::string_view kDividerMark = "=======";
constexpr std::string_view kReplaceMark = ">>>>>>> REPLACE";
constexpr size_t kContextLines = 2;
// Beyond this, the lines in between count as all different.
constexpr size_t kLargestTable = 16 << 20;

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

struct Change {
  char sign = ' ';
  std::string_view line;
};
using Changes = std::vector<Change>;

// By the longest common subsequence.
Changes changes_between(const Lines& a, const Lines& b) {
  const size_t width = b.size() + 1;
  std::vector<uint32_t> common;
  if ((a.size() + 1) * width <= kLargestTable) {
    common.resize((a.size() + 1) * width);
    for (size_t i = a.size(); i-- > 0;) {
      for (size_t j = b.size(); j-- > 0;) {
        const size_t at = i * width + j;
        common[at] = a[i] == b[j] ? common[at + width + 1] + 1 : std::max(common[at + width], common[at + 1]);
      }
    }
  }
  Changes changes;
  for (size_t i = 0, j = 0; i < a.size() || j < b.size();) {
    if (i < a.size() && j < b.size() && a[i] == b[j]) {
      changes.push_back({' ', a[i++]});
      ++j;
    } else if (i < a.size() && (j == b.size() || common.empty() ||
                                common[(i + 1) * width + j] >= common[i * width + j + 1])) {
      changes.push_back({'-', a[i++]});
    } else {
      changes.push_back({'+', b[j++]});
    }
  }
  return changes;
}

// The runs of lines that are within `context` of a change.
std::vector<Changes> hunks_of(const Changes& changes, size_t context) {
  std::vector<Changes> hunks;
  size_t end = 0;
  for (size_t i = 0; i < changes.size(); ++i) {
    if (changes[i].sign == ' ') continue;
    const size_t start = i - std::min(i, context);
    if (hunks.empty() || start > end) hunks.emplace_back();
    const size_t first = std::max(start, end);
    end = std::min(i + context + 1, changes.size());
    for (size_t line = first; line < end; ++line) hunks.back().push_back(changes[line]);
  }
  return hunks;
}

const std::string* text_in(const FamilyFiles& files, const std::string& path) {
  if (const auto own = files.find(path); own != files.end()) return &own->second;
  const auto builtin = jit::embedded_files().find(path);
  return builtin == jit::embedded_files().end() ? nullptr : &builtin->second;
}

Changes changes_of(const FamilyFiles& from, const std::string& path, const std::string& text) {
  const std::string* old = text_in(from, path);
  if (old != nullptr && *old == text) return {};
  return changes_between(old != nullptr ? lines_of(*old) : Lines{}, lines_of(text));
}

// Says why it does not fit; empty if it did.
std::string apply_to(std::string& text, const Edit& edit) {
  if (edit.before.empty() && !text.empty()) return "the file exists, so the text to replace may not be empty";
  const size_t at = text.find(edit.before);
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
  for (const auto& [path, wanted] : to) {
    const Changes changes = changes_of(from, path, wanted);
    const std::string* old = text_in(from, path);
    // Until each edit's text occurs once. At worst, that is the whole file.
    for (size_t context = kContextLines;; context *= 2) {
      std::vector<Edit> edits;
      std::string text = old != nullptr ? *old : "";
      for (const Changes& hunk : hunks_of(changes, context)) {
        Edit& edit = edits.emplace_back(Edit{path});
        for (const auto& [sign, line] : hunk) {
          if (sign != '+') edit.before += line;
          if (sign != '-') edit.after += line;
        }
      }
      if (!std::ranges::all_of(edits, [&](const Edit& edit) { return apply_to(text, edit).empty(); }))
        continue;
      all.insert(all.end(), edits.begin(), edits.end());
      break;
    }
  }
  return all;
}

std::string difference(const FamilyFiles& from, const FamilyFiles& to) {
  std::string text;
  for (const auto& [path, wanted] : to) {
    for (const Changes& hunk : hunks_of(changes_of(from, path, wanted), kContextLines)) {
      text += formatted("@@ {}\n", path);
      for (const auto& [sign, line] : hunk)
        text += formatted("{}{}\n", sign, line.substr(0, line.find('\n')));
    }
  }
  return text;
}

}  // namespace tilehound::evolve
