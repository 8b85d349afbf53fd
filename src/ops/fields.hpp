// The text form that problems, configs and objectives share: "name:key=value,key=value".
#pragma once

#include <charconv>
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

}  // namespace tilehound
