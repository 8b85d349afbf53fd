// The matrix products in the lines that cuBLAS and cuBLASLt log.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "sources/product.hpp"

namespace tilehound::sources {

struct LoggedCall {
  int64_t line = 0;
  std::optional<Product> product;  // Nothing if the call is cut off, mixed with another, or grouped.
  bool grouped = false;
};

bool is_cublas_lt_line(std::string_view line);
// Processes that share a file may put several calls on one line.
std::vector<LoggedCall> cublas_lt_calls(std::string_view line, int64_t number);

bool begins_cublas_call(std::string_view line);

// A call of cuBLAS takes many lines.
class CublasCalls {
 public:
  // The call that this line ends, or cuts off.
  std::optional<LoggedCall> take(std::string_view line, int64_t number);
  // The call that is still open.
  std::optional<LoggedCall> finish();

 private:
  struct Call {
    std::string function;  // In lower case, without "cublas".
    int64_t line = 0;
    std::map<std::string, std::string, std::less<>> arguments;
    std::string math_mode;
    bool garbled = false;  // An argument came twice, so two calls are interleaved.
    bool timed = false;    // All its arguments have come.

    std::optional<Product> product() const;
  };

  std::optional<Call> open_;
};

}  // namespace tilehound::sources
