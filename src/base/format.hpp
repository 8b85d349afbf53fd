// Text formatting. fmt's formatting engine is compiled once, in format.cpp.
#pragma once

#include <fmt/core.h>

#include <string>
#include <string_view>
#include <vector>

namespace tilehound {

std::string vformatted(fmt::string_view pattern, fmt::format_args arguments);

template <class... Args>
std::string formatted(fmt::format_string<Args...> pattern, Args&&... arguments) {
  return vformatted(pattern, fmt::make_format_args(arguments...));
}

std::string join(const std::vector<std::string>& pieces, std::string_view separator);

// Empty pieces are kept: "a,,b" has three.
std::vector<std::string_view> split(std::string_view text, char separator);

}  // namespace tilehound
