// JSON of any size, taken one object at a time, and the importers of its dialects.
#pragma once

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>

#include "sources/collector.hpp"
#include "sources/input.hpp"

namespace tilehound::sources {

using Json = nlohmann::json;

// Cuts the objects out of an array, or out of JSON lines, without parsing them. Most of a trace is of no
// interest, and finding where an object ends is far quicker than parsing it.
class ObjectStream {
 public:
  explicit ObjectStream(Input& input) : input_(input) {}

  // The next object's text, which lasts until the next call. Nothing at a ']' or at the end of the input.
  std::optional<std::string_view> next();

  // Where the last object began.
  int64_t line() const { return line_; }
  // The input ended inside an object or an array.
  bool unfinished() const { return unfinished_; }

 private:
  bool find_object();

  Input& input_;
  std::string object_;
  int64_t line_ = 0;
  int open_arrays_ = 0;
  bool unfinished_ = false;
};

// Also takes the NaN and Infinity that Python writes. Throws Cause::kBadInput.
Json parse_object(std::string_view text);

// The same for a whole file, which the message names.
Json read_json_file(const std::string& path);

// Null if `object` is not an object, or lacks `key`.
const Json& member(const Json& object, std::string_view key);

// A string's content, or a number or boolean as it is written. Empty for null.
std::string scalar_text(const Json& value);

// A PyTorch profiler trace, from its first event on.
void read_trace(ObjectStream& events, Collector& collector);

}  // namespace tilehound::sources
