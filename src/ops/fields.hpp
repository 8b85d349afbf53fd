// The text form that problems, configs and objectives share: "name:key=value,key=value".
#pragma once

#include <charconv>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/error.hpp"

namespace tilehound {

struct Record {
  std::string_view name;
  std::string_view rest;  // Empty without a colon.
};
Record parse_record(std::string_view text);

// Throws Cause::kBadInput for a piece without "=", and for a key that comes twice.
std::vector<std::pair<std::string_view, std::string_view>> parse_assignments(std::string_view text);

template <class Integer>
Integer parse_number(std::string_view name, std::string_view text) {
  Integer value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error == std::errc::result_out_of_range)
    fail(Cause::kBadInput, "{} is {}, which is too large", name, text);
  if (error != std::errc{} || end != text.data() + text.size()) {
    fail(Cause::kBadInput, "{} is \"{}\"; expected a whole number", name, text);
  }
  return value;
}

// A part of a problem's description. Its name is the same in text, in a table's header and in JSON.
struct Field {
  enum Kind { kSize, kType, kWord, kFlag };

  std::string_view name;
  Kind kind = kSize;
  bool required = false;
};

// What a text gives an operation's fields. A flag may stand alone. Failures are Cause::kBadInput.
class FieldValues {
 public:
  FieldValues(std::string_view operation, std::span<const Field> fields, std::string_view text);

  bool has(std::string_view name) const { return values_.contains(name); }
  std::string_view word(std::string_view name, std::string_view otherwise = "") const;
  // Only a value that is given must lie in the range.
  int64_t size(std::string_view name, int64_t most, int64_t otherwise = 0, int64_t least = 1) const;
  bool flag(std::string_view name) const { return size(name, 1, 0, 0) == 1; }

 private:
  std::map<std::string, std::string, std::less<>> values_;
};

}  // namespace tilehound
