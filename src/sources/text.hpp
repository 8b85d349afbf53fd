// Words and numbers as people and spreadsheets write them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/format.hpp"

namespace tilehound::sources {

constexpr size_t kNowhere = std::string_view::npos;

inline bool is_digit(char c) { return c >= '0' && c <= '9'; }
inline bool starts_with_digit(std::string_view text) { return !text.empty() && is_digit(text.front()); }
inline bool contains(std::string_view text, std::string_view part) { return text.find(part) != kNowhere; }

std::string_view trimmed(std::string_view text);
// Letters in lower case and digits alone: "Batch count" and "batch_count" are both "batchcount".
std::string squeezed(std::string_view text);
// Squeezed, and without a remark in brackets, as in "M (tokens)".
std::string column_key(std::string_view name);

// The pieces between any of `separators`, without the empty ones.
std::vector<std::string_view> words(std::string_view text, std::string_view separators);

// What lies between the first `opening` and the next `closing`. Nothing unless both are there.
std::optional<std::string_view> between(std::string_view text, std::string_view opening, char closing);

// Typographic spaces, quotes and multiplication signs as their ASCII look-alikes.
std::string plain_punctuation(std::string_view text);

// In double quotes and shortened, with every byte that is not printable ASCII escaped.
std::string in_quotes(std::string_view text);

// Digits and nothing else, as programs write them.
std::optional<int64_t> plain_number(std::string_view text);

// Throws Cause::kBadInput if the comma or space that parts a row's cells also seems to part thousands, as in
// "16,4,096" or "16, 14,336".
void refuse_cut_number(std::string_view row, char separator);
[[noreturn]] void fail_as_one_number_or_two(std::string_view text);

// A whole number from 1 to `largest`: 4096, 4096.0, 4.096e3, or with its thousands set apart. Throws
// Cause::kBadInput, with `name` in the message.
int64_t parse_count(std::string_view name, std::string_view text, int64_t largest);

}  // namespace tilehound::sources
