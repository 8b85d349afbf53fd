#include "ops/fields.hpp"

namespace tilehound {
namespace {

std::string_view without_spaces(std::string_view text) {
  while (text.starts_with(' ')) text.remove_prefix(1);
  while (text.ends_with(' ')) text.remove_suffix(1);
  return text;
}

// A comma within brackets belongs to its value, as in "epilogue=max(acc,0)".
std::vector<std::string_view> split_outside_brackets(std::string_view text) {
  std::vector<std::string_view> pieces;
  size_t start = 0;
  int depth = 0;
  for (size_t i = 0; i < text.size(); ++i) {
    depth += int{text[i] == '('} - int{text[i] == ')'};
    if (text[i] != ',' || depth > 0) continue;
    pieces.push_back(text.substr(start, i - start));
    start = i + 1;
  }
  pieces.push_back(text.substr(start));
  return pieces;
}

}  // namespace

Record parse_record(std::string_view text) {
  const size_t colon = text.find(':');
  return {without_spaces(text.substr(0, colon)),
          colon == std::string_view::npos ? "" : text.substr(colon + 1)};
}

std::vector<std::pair<std::string_view, std::string_view>> parse_assignments(std::string_view text) {
  std::vector<std::pair<std::string_view, std::string_view>> assignments;
  if (without_spaces(text).empty()) return assignments;
  for (const std::string_view piece : split_outside_brackets(text)) {
    const size_t equals = piece.find('=');
    if (equals == std::string_view::npos) fail(Cause::kBadInput, "found \"{}\"; expected name=value", piece);
    const std::string_view key = without_spaces(piece.substr(0, equals));
    for (const auto& earlier : assignments) {
      if (earlier.first == key) fail(Cause::kBadInput, "{} is given twice", key);
    }
    assignments.emplace_back(key, without_spaces(piece.substr(equals + 1)));
  }
  return assignments;
}

}  // namespace tilehound
