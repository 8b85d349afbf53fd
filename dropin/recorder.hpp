// Counts calls by shape in a CSV file that other processes may be adding to.
#pragma once

#include <sys/types.h>

#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <tuple>

#include "base/files.hpp"
#include "ops/gemm/shape.hpp"

namespace tilehound::dropin {

// A process has a row of its own for each shape, and rewrites the row's count at every call. So the file is
// complete at all times, however the process ends; readers add up the rows of a shape. Thread-safe.
class Recorder {
 public:
  explicit Recorder(std::string path) : path_(std::move(path)) {}

  // Throws Cause::kStorage at the first failure, and does nothing from then on.
  void count(const gemm::Shape& shape);

 private:
  struct Row {
    off_t count_offset = 0;
    int64_t calls = 0;
  };

  Row append_row(const gemm::Shape& shape);
  void require(bool success);

  std::string path_;
  std::mutex mutex_;
  std::optional<OpenFile> file_;
  bool failed_ = false;
  std::map<std::tuple<int64_t, int64_t, int64_t, int64_t, uint64_t>, Row> rows_;
};

}  // namespace tilehound::dropin
