#include "sources/input.hpp"

#include <unistd.h>
#include <zlib.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "base/error.hpp"
#include "sources/text.hpp"

namespace tilehound::sources {
namespace {

// Even, and zlib fills every block but the last, so no UTF-16 unit spans two blocks.
constexpr unsigned kBlockBytes = 1 << 18;

// Nothing past the basic plane means anything to an importer, so surrogates become U+FFFD.
std::string utf16_to_utf8(std::string_view bytes, bool big_endian) {
  std::string text;
  text.reserve(bytes.size() / 2);
  for (size_t at = 0; at + 1 < bytes.size(); at += 2) {
    int unit = (bytes[at + !big_endian] & 0xFF) << 8 | (bytes[at + big_endian] & 0xFF);
    if (unit >= 0xD800 && unit < 0xE000) unit = 0xFFFD;
    if (unit < 0x80) {
      text += static_cast<char>(unit);
      continue;
    }
    if (unit >= 0x800) text += static_cast<char>(0xE0 | unit >> 12);
    text += static_cast<char>(unit >= 0x800 ? 0x80 | (unit >> 6 & 0x3F) : 0xC0 | unit >> 6);
    text += static_cast<char>(0x80 | (unit & 0x3F));
  }
  return text;
}

}  // namespace

void refuse_binary(std::string_view head) {
  if (head.starts_with("PK\x03\x04") || head.starts_with("\xd0\xcf\x11\xe0")) {
    fail(Cause::kBadInput,
         "this is a workbook or a zip archive; save the sheet as CSV, or unpack the archive");
  }
  if (head.substr(0, 1024).find('\0') != kNowhere) {
    fail(Cause::kBadInput, "this is not text in UTF-8 or UTF-16, plain or gzip; convert or unpack it");
  }
}

Input::Input(const std::string& path)
    : file_(path == "-" ? gzdopen(dup(STDIN_FILENO), "rb") : gzopen(path.c_str(), "rbe"), gzclose) {
  if (!file_) fail(Cause::kBadInput, "cannot be opened: {}", std::generic_category().message(errno));
}

std::string Input::read_block() {
  std::string block(kBlockBytes, '\0');
  const int size = gzread(file_.get(), block.data(), kBlockBytes);
  int status = Z_OK;
  gzerror(file_.get(), &status);
  if (status == Z_ERRNO) fail(Cause::kBadInput, "cannot be read: {}", std::generic_category().message(errno));
  if (size < 0) fail(Cause::kBadInput, "the gzip data is damaged; copy or compress the file again");
  block.resize(size);
  ended_ = block.size() < kBlockBytes;
  cut_short_ = ended_ && status == Z_BUF_ERROR;
  return block;
}

void Input::detect_encoding(std::string& block) {
  // Without a mark, UTF-16 shows in the zero half of its first two characters.
  const auto zeros_from = [&](size_t at) {
    return block.size() >= 4 && block[at] == 0 && block[at + 2] == 0 && block[1 - at] != 0 &&
           block[3 - at] != 0;
  };
  const bool little_mark = block.starts_with("\xff\xfe");
  const bool big_mark = block.starts_with("\xfe\xff");
  encoding_ = little_mark || zeros_from(1) ? Encoding::kUtf16Little
              : big_mark || zeros_from(0)  ? Encoding::kUtf16Big
                                           : Encoding::kUtf8;
  block.erase(0, little_mark || big_mark ? 2 : block.starts_with("\xef\xbb\xbf") ? 3 : 0);
}

void Input::append(std::string_view text) {
  while (!text.empty()) {
    if (after_return_ && text.front() == '\n') text.remove_prefix(1);
    const size_t end = text.find('\r');
    buffer_ += text.substr(0, end);
    after_return_ = end != kNowhere;
    if (!after_return_) return;
    buffer_ += '\n';
    text.remove_prefix(end + 1);
  }
}

std::string_view Input::peek() {
  if (!ended_ && buffer_.size() - position_ < kWindow) {
    buffer_.erase(0, position_);
    position_ = 0;
    // Reading twice the window means that a byte is moved about once.
    while (!ended_ && buffer_.size() < 2 * kWindow) {
      std::string block = read_block();
      if (encoding_ == Encoding::kUnknown) detect_encoding(block);
      if (encoding_ != Encoding::kUtf8) block = utf16_to_utf8(block, encoding_ == Encoding::kUtf16Big);
      append(block);
    }
  }
  return std::string_view(buffer_).substr(position_);
}

void Input::skip(size_t bytes) {
  line_ += std::ranges::count(std::string_view(buffer_).substr(position_, bytes), '\n');
  position_ += bytes;
}

std::optional<std::string_view> Input::next_line() {
  const std::string_view rest = peek();
  if (rest.empty()) return {};
  const size_t end = rest.find('\n');
  position_ += end == kNowhere ? rest.size() : end + 1;
  line_ += end != kNowhere;
  return rest.substr(0, end);
}

}  // namespace tilehound::sources
