#include "evolve/containment.hpp"

#include <algorithm>
#include <cctype>

#include "base/error.hpp"
#include "evolve/records.hpp"

namespace tilehound::evolve {
namespace {

constexpr size_t kLargestSource = 256 << 10;
constexpr size_t kLargestManifest = 32 << 10;
constexpr size_t kMostFiles = 64;
constexpr size_t kLongestPath = 200;

bool is_word_character(unsigned char c) { return std::isalnum(c) != 0 || c == '_'; }

// The preprocessor joins these lines before it looks for directives.
std::string with_lines_joined(std::string_view text) {
  std::string joined;
  for (size_t i = 0; i < text.size(); ++i) {
    const size_t end = text[i] == '\\' ? text.find_first_not_of(" \t", i + 1) : std::string::npos;
    if (end != std::string::npos && text[end] == '\n') {
      i = end;
    } else {
      joined += text[i];
    }
  }
  return joined;
}

// The word at the start of `text`, past blanks and comments.
std::string_view next_word(std::string_view text) {
  for (;;) {
    text.remove_prefix(std::min(text.find_first_not_of(" \t"), text.size()));
    const size_t end = text.starts_with("/*") ? text.find("*/", 2) : std::string::npos;
    if (end == std::string::npos) break;
    text.remove_prefix(end + 2);
  }
  return text.substr(0, std::ranges::find_if_not(text, is_word_character) - text.begin());
}

bool names_a_file(std::string_view directive) {
  return directive.starts_with("include") || directive == "import" || directive == "embed" ||
         directive == "line";
}

// It looks inside comments and strings too: a scan that skipped them could be led to differ from the
// compiler.
std::vector<std::string> includes_of(const std::string& path, std::string_view source) {
  const std::string text = with_lines_joined(source);
  if (text.find("__has_include") != std::string::npos || text.find("__has_embed") != std::string::npos) {
    fail(Cause::kBadInput, "{} asks the compiler about other files, which is not allowed", path);
  }
  constexpr std::string_view kInclude = "#include \"";
  std::vector<std::string> names;
  for (size_t at = 0; at < text.size(); ++at) {
    const std::string_view rest = std::string_view(text).substr(at);
    const size_t mark = rest.starts_with('#')      ? 1
                        : rest.starts_with("%:")   ? 2
                        : rest.starts_with("?\?=") ? 3
                                                   : 0;
    if (mark == 0) continue;
    const std::string_view word = next_word(rest.substr(mark));
    const bool is_line_marker = !word.empty() && std::isdigit(static_cast<unsigned char>(word[0])) != 0 &&
                                next_word(rest.substr(word.end() - rest.begin())).empty() &&
                                rest.substr(0, rest.find('\n')).find('"') != std::string::npos;
    if (!names_a_file(word) && !is_line_marker) continue;
    const std::string_view line = rest.substr(0, rest.find('\n'));
    const size_t close = line.find('"', kInclude.size());
    if (!line.starts_with(kInclude) || close == std::string::npos) {
      fail(Cause::kBadInput,
           "{} has `{}`; only #include \"name\" is allowed, of the family's files or built-in headers", path,
           line.substr(0, kLongestPath));
    }
    require_plain_path(names.emplace_back(line.substr(kInclude.size(), close - kInclude.size())));
  }
  return names;
}

bool is_plain_text(std::string_view text) {
  const auto is_control = [](unsigned char c) { return c < ' ' && c != '\n' && c != '\t'; };
  return std::ranges::none_of(text, is_control) && text.find("?\?/") == std::string::npos &&
         Json::parse(json_text(text)).get<std::string>() == text;
}

}  // namespace

void require_plain_path(std::string_view path) {
  const auto is_plain = [](std::string_view part) {
    return !part.empty() && !part.starts_with('.') &&
           std::ranges::all_of(part, [](char c) { return is_word_character(c) || c == '-' || c == '.'; });
  };
  if (path.size() > kLongestPath || !std::ranges::all_of(split(path, '/'), is_plain)) {
    fail(Cause::kBadInput,
         "the path \"{}\" is outside the workspace, or not plain; use a name such as kernel.cuh",
         path.substr(0, kLongestPath));
  }
}

std::vector<std::string> require_family_file(const std::string& path, std::string_view text) {
  require_plain_path(path);
  if (path != kManifestName && !path.ends_with(".cuh") && !path.ends_with(".h")) {
    fail(Cause::kBadInput, "the path is {}; a family has only {} and .cuh and .h files", path, kManifestName);
  }
  // So that no folder can take a file's name.
  if (path.find('/', path.find('.')) != std::string::npos) {
    fail(Cause::kBadInput, "the path is {}; a folder's name may have no dot", path);
  }
  if (const size_t largest = path == kManifestName ? kLargestManifest : kLargestSource;
      text.size() > largest) {
    fail(Cause::kBadInput, "{} is larger than {} KiB", path, largest >> 10);
  }
  if (!is_plain_text(text)) {
    fail(Cause::kBadInput,
         "{} must be UTF-8 text with Unix line ends, and no control characters or trigraphs", path);
  }
  return path == kManifestName ? std::vector<std::string>{} : includes_of(path, text);
}

Family contained_family(const FamilyFiles& files) {
  if (files.size() > kMostFiles) fail(Cause::kBadInput, "a family has at most {} files", kMostFiles);
  for (const auto& [path, text] : files) {
    for (const std::string& name : require_family_file(path, text)) {
      if (files.contains(name) || jit::embedded_files().contains(name)) continue;
      fail(Cause::kBadInput, "{} includes {}, which is neither in the family nor a built-in header", path,
           name);
    }
  }
  try {
    return make_family(files);
  } catch (const Error& error) {
    fail(Cause::kBadInput, "{}: {}", kManifestName, error.what());
  }
}

}  // namespace tilehound::evolve
