#include "sources/text.hpp"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <span>
#include <tuple>
#include <utility>

#include "base/error.hpp"

namespace tilehound::sources {
namespace {

bool all_digits(std::string_view text) { return !text.empty() && std::ranges::all_of(text, is_digit); }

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

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kBlank = " \t\r\n\f\x1a";  // DOS programs end a file with 0x1a.
  const size_t first = text.find_first_not_of(kBlank);
  return first == kNowhere ? std::string_view()
                           : text.substr(first, text.find_last_not_of(kBlank) + 1 - first);
}

std::string squeezed(std::string_view text) {
  std::string result = lowercase(text);
  std::erase_if(result, [](char c) { return !is_digit(c) && (c < 'a' || c > 'z'); });
  return result;
}

std::string column_key(std::string_view name) { return squeezed(name.substr(0, name.find('('))); }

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
      {"\u00d7", "x"}, {"\u2715", "x"},  {"\u00a0", " "},  {"\u2009", " "}, {"\u202f", " "},
      {"\u2019", "'"}, {"\u201c", "\""}, {"\u201d", "\""}, {"\u200b", ""},  {"\ufeff", ""}};
  std::string result;
  for (size_t at = 0; at < text.size();) {
    std::string_view found = text.substr(at, 1);
    std::string_view plain = found;
    for (const auto& pair : std::span(kLookAlikes, found.front() & 0x80 ? std::size(kLookAlikes) : 0)) {
      if (text.substr(at).starts_with(pair.first)) std::tie(found, plain) = pair;
    }
    result += plain;
    at += found.size();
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

void refuse_cut_number(std::string_view row, char separator) {
  constexpr std::string_view kDigits = "0123456789";
  std::string_view cut;        // Up to three digits, the separator, and three more.
  bool spaced_commas = false;  // As in "16, 14,336", where a bare comma parts no cells.
  bool quoted = false;
  for (size_t at = 1; at < row.size(); ++at) {
    quoted ^= row[at - 1] == '"';
    if (quoted || row[at] != separator || !is_digit(row[at - 1])) continue;
    const std::string_view after = row.substr(at + 1);
    spaced_commas |= separator == ',' && after.starts_with(' ') && starts_with_digit(trimmed(after));
    const size_t first = row.find_last_not_of(kDigits, at - 1) + 1;
    const bool grouped = at - first <= 3 && std::min(after.find_first_not_of(kDigits), after.size()) == 3;
    if (grouped && (cut.empty() || after.front() == '0')) cut = row.substr(first, at + 4 - first);
  }
  if (!cut.empty() && (spaced_commas || cut[cut.size() - 3] == '0')) fail_as_one_number_or_two(cut);
}

void fail_as_one_number_or_two(std::string_view text) {
  fail(Cause::kBadInput,
       "{} may be one number or two; write a number as digits only, with no leading zero, and name any other "
       "field, as in calls=2",
       in_quotes(text));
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
