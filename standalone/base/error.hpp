// Stands in for tilehound's errors, without its formatting library. Every failure is a std::runtime_error.
#pragma once

#include <cmath>
#include <functional>
#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace tilehound {

enum class Cause { kBadInput, kUnavailable, kOutOfMemory, kGpu, kCompile, kInternal };

class Error : public std::runtime_error {
 public:
  Error(Cause cause, const std::string& message) : std::runtime_error(message), cause_(cause) {}
  Cause cause() const { return cause_; }

 private:
  Cause cause_;
};

// Each {} takes the next argument, in its default format.
template <class... Args>
std::string formatted(std::string_view pattern, const Args&... arguments) {
  std::ostringstream text;
  [[maybe_unused]] const auto put = [&](const auto& argument) {
    text << pattern.substr(0, pattern.find('{')) << argument;
    pattern.remove_prefix(pattern.find('}') + 1);
  };
  (put(arguments), ...);
  text << pattern;
  return text.str();
}

template <class... Args>
[[noreturn]] void fail(Cause cause, std::string_view pattern, const Args&... arguments) {
  throw Error(cause, formatted(pattern, arguments...));
}

}  // namespace tilehound
