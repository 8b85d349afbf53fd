// Helpers for text and lists. fmt's formatting engine is compiled once, in format.cpp.
#pragma once

#include <fmt/core.h>

#include <functional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace tilehound {

std::string vformatted(fmt::string_view pattern, fmt::format_args arguments);

template <class... Args>
std::string formatted(fmt::format_string<Args...> pattern, Args&&... arguments) {
  return vformatted(pattern, fmt::make_format_args(arguments...));
}

// What `function` makes of each element, in their order.
template <class Range, class Function>
auto mapped(const Range& range, const Function& function) {
  std::vector<std::decay_t<std::invoke_result_t<Function, decltype(*std::begin(range))>>> results;
  for (const auto& element : range) results.push_back(std::invoke(function, element));
  return results;
}

// Of anything that formatted() can print.
template <class Range = std::vector<std::string>, class Projection = std::identity>
std::string join(const Range& pieces, std::string_view separator, const Projection& projection = {}) {
  std::string text;
  for (std::string_view before; const auto& piece : pieces)
    text += formatted("{}{}", std::exchange(before, separator), std::invoke(projection, piece));
  return text;
}

// Empty pieces are kept: "a,,b" has three.
std::vector<std::string_view> split(std::string_view text, char separator);

std::string lowercase(std::string_view text);  // Of ASCII letters, whatever the locale.
bool is_one_of(std::string_view word, std::initializer_list<std::string_view> choices);

}  // namespace tilehound
