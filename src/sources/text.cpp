#include "sources/text.hpp"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <utility>

#include "base/error.hpp"

namespace tilehound::sources {
namespace {

bool all_digits(std::string_view text) { return !text.empty() && std::ranges::all_of(text, is_digit); }

// In bytes; 0 if `text` does not begin with a character of several bytes.
size_t utf8_length(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text.front());
  if (lead < 0xC2 || lead > 0xF4) return 0;
  const size_t length = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  const auto continues = [](char c) { return (c & 0xC0) == 0x80; };
  return text.size() >= length && std::ranges::all_of(text.substr(1, length - 1), continues) ? length : 0;
}

// "4096.00" and "16,0" lose their fraction. "16.000" keeps it, since it may be sixteen thousand.
std::string_view without_zero_fraction(std::string_view text) {
  const size_t mark = text.find_last_of(".,");
  if (mark == kNowhere || text.find_first_not_of('0', mark + 1) != kNowhere) return text;
  const bool may_be_thousands = text.size() - mark == 4 && (mark <= 3 || text[mark - 4] == text[mark]);
  return may_be_thousands ? text : text.substr(0, mark);
}

// "12,288" or "1 000 000" as digits alone; any other text as it is.
std::string without_grouping(std::string_view text) {
  const size_t mark = text.find_first_of(",. '_");
  if (mark == kNowhere || mark == 0 || mark > 3 || text.front() == '0') return std::string(text);
  std::string digits(text.substr(0, mark));
  for (const std::string_view group : split(text.substr(mark + 1), text[mark])) {
    if (group.size() != 3) return std::string(text);
    digits += group;
  }
  return digits;
}

std::optional<double> whole_value(std::string_view text) {
  const std::string digits = without_grouping(without_zero_fraction(text));
  if (!all_digits(digits) && !(starts_with_digit(digits) && contains(lowercase(digits), "e"))) return {};
  double value = 0;
  const auto [end, status] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
  if (status != std::errc() || end != digits.data() + digits.size() || value != std::floor(value)) return {};
  return value;
}

}  // namespace

bool is_one_of(std::string_view word, std::initializer_list<std::string_view> choices) {
  return std::ranges::find(choices, word) != choices.end();
}

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kBlank = " \t\r\n\f\x1a";  // DOS programs end a file with 0x1a.
  const size_t first = text.find_first_not_of(kBlank);
  return first == kNowhere ? std::string_view()
                           : text.substr(first, text.find_last_not_of(kBlank) + 1 - first);
}

std::string lowercase(std::string_view text) {
  std::string result(text);
  for (char& c : result) {
    if (c >= 'A' && c <= 'Z') c += 'a' - 'A';
  }
  return result;
}

std::vector<std::string_view> words(std::string_view text, std::string_view separators) {
  std::vector<std::string_view> result;
  for (size_t start = text.find_first_not_of(separators); start != kNowhere;) {
    const size_t end = text.find_first_of(separators, start);
    result.push_back(text.substr(start, end - start));
    start = text.find_first_not_of(separators, end);
  }
  return result;
}

std::optional<std::string_view> between(std::string_view text, std::string_view opening, char closing) {
  const size_t start = text.find(opening);
  if (start == kNowhere) return {};
  text.remove_prefix(start + opening.size());
  const size_t end = text.find(closing);
  if (end == kNowhere) return {};
  return text.substr(0, end);
}

std::string plain_punctuation(std::string_view text) {
  static constexpr std::pair<std::string_view, std::string_view> kLookAlikes[] = {
      {"\u00d7", "x"}, {"\xd7", "x"},   {"\u2715", "x"},  {"\u00a0", " "},  {"\xa0", " "},  {"\u2009", " "},
      {"\u202f", " "}, {"\u2019", "'"}, {"\u201c", "\""}, {"\u201d", "\""}, {"\u200b", ""}, {"\ufeff", ""}};
  std::string result;
  while (!text.empty()) {
    std::string_view character = text.substr(0, std::max<size_t>(1, utf8_length(text)));
    text.remove_prefix(character.size());
    if (character.front() & 0x80) {
      for (const auto& [fancy, plain] : kLookAlikes) {
        if (character == fancy) character = plain;
      }
    }
    result += character;
  }
  return result;
}

std::string in_quotes(std::string_view text) {
  constexpr size_t kLongest = 60;
  std::string result = "\"";
  for (const char c : text.substr(0, kLongest)) {
    result += c >= ' ' && c <= '~' ? std::string(1, c) : formatted("\\x{:02x}", c & 0xFF);
  }
  return result + (text.size() > kLongest ? "...\"" : "\"");
}

std::optional<int64_t> plain_number(std::string_view text) {
  int64_t value = 0;
  if (!all_digits(text) || std::from_chars(text.data(), text.data() + text.size(), value).ec != std::errc()) {
    return {};
  }
  return value;
}

int64_t parse_count(std::string_view name, std::string_view text, int64_t largest) {
  text = trimmed(text);
  if (text.empty()) fail(Cause::kBadInput, "{} is missing; expected a whole number", name);
  if (text.size() <= 7 && text.ends_with(".000") && text.find('.') <= 3) {
    fail(Cause::kBadInput, "{} is {}, which may or may not mean thousands; write digits only", name,
         in_quotes(text));
  }
  const std::optional<double> value = whole_value(text);
  if (!value) fail(Cause::kBadInput, "{} is {}; expected a whole number", name, in_quotes(text));
  if (*value < 1 || *value > static_cast<double>(largest)) {
    fail(Cause::kBadInput, "{} is {}; expected a whole number from 1 to {}", name, in_quotes(text), largest);
  }
  return static_cast<int64_t>(*value);
}

}  // namespace tilehound::sources
