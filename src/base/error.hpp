// The one exception type. Its message names the offending value and the way out.
#pragma once

#include <stdexcept>
#include <utility>

#include "base/format.hpp"

namespace tilehound {

enum class Cause {
  kBadInput,     // The caller's arguments or files.
  kUnavailable,  // No GPU, a missing library, or no kernel for this call.
  kOutOfMemory,  // On the GPU.
  kGpu,          // Any other failure of the driver or a vendor library.
  kCompile,      // A kernel did not compile, or compiled badly.
  kStorage,      // A database, pack or other file could not be read or written.
  kInternal,
};

class Error : public std::runtime_error {
 public:
  Error(Cause cause, const std::string& message) : std::runtime_error(message), cause_(cause) {}
  Cause cause() const { return cause_; }

 private:
  Cause cause_;
};

template <class... Args>
[[noreturn]] void fail(Cause cause, fmt::format_string<Args...> pattern, Args&&... arguments) {
  throw Error(cause, formatted(pattern, std::forward<Args>(arguments)...));
}

}  // namespace tilehound
