#include "evolve/redact.hpp"

#include <algorithm>
#include <charconv>
#include <optional>
#include <vector>

namespace tilehound::evolve {
namespace {

constexpr size_t kLongestEscape = 8;

// The ASCII character that all of `text` stands for.
std::optional<char> escaped_character(std::string_view text) {
  const auto number = [&](size_t skipped, int base) -> std::optional<char> {
    unsigned code = 0;
    const auto [end, error] = std::from_chars(text.begin() + skipped, text.end(), code, base);
    return error == std::errc{} && end == text.end() && code < 128 ? std::optional<char>(code) : std::nullopt;
  };
  if (text.size() == 5 && text.starts_with('u')) return number(1, 16);
  if (text.size() == 3 && text.starts_with('%')) return number(1, 16);
  if (!text.ends_with(';')) return std::nullopt;
  text.remove_suffix(1);
  if (text.starts_with("&#")) return text.starts_with("&#x") ? number(3, 16) : number(2, 10);
  for (const auto& [name, meaning] :
       {std::pair{"&quot", '"'}, {"&apos", '\''}, {"&amp", '&'}, {"&lt", '<'}, {"&gt", '>'}}) {
    if (text == name) return meaning;
  }
  return std::nullopt;
}

struct Unescaped {
  std::string text;
  std::vector<size_t> starts{0};  // Of each character in the original, and of what follows the last.
};

// Undoes escapes until none is left. Each layer of JSON adds backslashes, so all of them are dropped.
Unescaped unescaped(std::string_view original) {
  Unescaped result;
  auto& [text, starts] = result;
  for (size_t i = 0; i < original.size(); ++i) {
    text += original[i];
    for (size_t length = 3; length <= std::min(kLongestEscape, text.size()); ++length) {
      const size_t start = text.size() - length;
      if (text[start] != 'u' && text[start] != '%' && text[start] != '&') continue;
      if (const std::optional<char> meaning = escaped_character(std::string_view(text).substr(start))) {
        text.replace(start, length, 1, *meaning);
        starts.resize(start + 1);
        length = 2;
      }
    }
    text.ends_with('\\') ? text.pop_back() : starts.push_back(i + 1);
  }
  return result;
}

// Each `wanted` in `searched` is replaced in `text`, where `place` says that it lies.
template <class Place>
std::string replaced(std::string_view text, std::string_view searched, std::string_view wanted, Place place) {
  std::string result;
  size_t from = 0;
  for (size_t at = 0; !wanted.empty() && (at = searched.find(wanted, from)) != std::string::npos;) {
    result.append(text.substr(place(from), place(at) - place(from))).append("[key]");
    from = at + wanted.size();
  }
  return result.append(text.substr(place(from)));
}

}  // namespace

std::string redacted(std::string_view text, std::string_view key) {
  const Unescaped bare = unescaped(text);
  const std::string rest =
      replaced(text, bare.text, unescaped(key).text, [&](size_t i) { return bare.starts[i]; });
  // Its first characters may have passed for the end of an escape, as after a percent sign.
  return replaced(rest, rest, key, [](size_t i) { return i; });
}

}  // namespace tilehound::evolve
