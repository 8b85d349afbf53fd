#include "ops/fields.hpp"

#include <algorithm>
#include <cctype>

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

FieldValues::FieldValues(std::string_view operation, std::span<const Field> fields, std::string_view text) {
  const auto names = [&](bool only_required) {
    std::vector<std::string> found;
    for (const Field& field : fields) {
      if (field.required || !only_required) found.emplace_back(field.name);
    }
    return join(found, ", ");
  };
  for (const std::string_view piece : split_outside_brackets(text)) {
    if (without_spaces(text).empty()) break;
    const size_t equals = piece.find('=');
    const std::string_view name = without_spaces(piece.substr(0, equals));
    const auto field = std::ranges::find(fields, name, &Field::name);
    if (field == fields.end() && !name.empty())
      fail(Cause::kBadInput, "{} has no \"{}\"; it has {}", operation, name, names(false));
    const bool bare = equals == std::string_view::npos;
    if (name.empty() || (bare && field->kind != Field::kFlag))
      fail(Cause::kBadInput, "found \"{}\"; expected name=value", piece);
    if (!values_.emplace(name, bare ? "1" : without_spaces(piece.substr(equals + 1))).second)
      fail(Cause::kBadInput, "{} is given twice", name);
  }
  for (const Field& field : fields) {
    if (field.required && !has(field.name))
      fail(Cause::kBadInput, "{} is missing; {} needs {}", field.name, operation, names(true));
  }
}

std::string_view FieldValues::word(std::string_view name, std::string_view otherwise) const {
  const auto found = values_.find(name);
  return found == values_.end() ? otherwise : found->second;
}

int64_t FieldValues::size(std::string_view name, int64_t most, int64_t otherwise, int64_t least) const {
  if (!has(name)) return otherwise;
  const auto value = parse_number<int64_t>(name, word(name));
  if (value < least || value > most)
    fail(Cause::kBadInput, "{} is {}; expected {} to {}", name, value, least, most);
  return value;
}

}  // namespace tilehound
