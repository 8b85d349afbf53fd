// A file or standard input as a stream of UTF-8, in bounded memory.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

struct gzFile_s;

namespace tilehound::sources {

// Undoes gzip and UTF-16, drops a byte-order mark, and ends every line with '\n' alone. A view that it
// returns lasts until the next read. Failures throw Cause::kBadInput, as does anything but UTF-8, or UTF-16
// with a byte-order mark. The message does not name the file.
class Input {
 public:
  // How far ahead peek() sees at least, and the longest line that is returned whole.
  static constexpr size_t kWindow = size_t{1} << 20;

  // "-" is standard input.
  explicit Input(const std::string& path);

  // What comes next: less than kWindow only at the end.
  std::string_view peek();
  void skip(size_t bytes);

  // Without its '\n'. Nothing at the end.
  std::optional<std::string_view> next_line();

  // The line of the next byte, from 1.
  int64_t line() const { return line_; }

  // The compressed stream stopped before its end.
  bool cut_short() const { return cut_short_; }

 private:
  std::string read_block();
  void choose_decoder(std::string& block);
  void decode(const std::string& block);
  void append(std::string_view text);

  std::unique_ptr<gzFile_s, int (*)(gzFile_s*)> file_;
  std::unique_ptr<void, int (*)(void*)> decoder_;
  std::string encoding_;
  std::string undecoded_;  // The start of a character that the next block ends.
  std::string buffer_;
  size_t position_ = 0;  // In buffer_.
  int64_t line_ = 1;
  bool after_return_ = false;  // The last byte appended was '\r', so a '\n' now ends no further line.
  bool ended_ = false;
  bool cut_short_ = false;
};

// All that an Input gives.
std::string read_text(const std::string& path);

}  // namespace tilehound::sources
