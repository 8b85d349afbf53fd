#include "sources/input.hpp"

#include <iconv.h>
#include <unistd.h>
#include <zlib.h>

#include <algorithm>
#include <cerrno>
#include <numeric>
#include <system_error>

#include "base/error.hpp"
#include "sources/text.hpp"

namespace tilehound::sources {
namespace {

constexpr unsigned kBlockBytes = 1 << 18;

}  // namespace

Input::Input(const std::string& path)
    : file_(path == "-" ? gzdopen(dup(STDIN_FILENO), "rb") : gzopen(path.c_str(), "rbe"), gzclose),
      decoder_(nullptr, iconv_close) {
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

void Input::choose_decoder(std::string& block) {
  if (block.starts_with("PK\x03\x04") || block.starts_with("\xd0\xcf\x11\xe0")) {
    fail(Cause::kBadInput, "it is a workbook or a zip archive; save the sheet as CSV, or unpack the archive");
  }
  if (block.starts_with("%PDF-")) fail(Cause::kBadInput, "it is a PDF; convert it, as with pdftotext");
  if (block.starts_with("\xef\xbb\xbf")) block.erase(0, 3);
  encoding_ = block.starts_with("\xff\xfe") || block.starts_with("\xfe\xff") ? "UTF-16" : "UTF-8";
  iconv_t decoder = iconv_open("UTF-8", encoding_.c_str());
  if (reinterpret_cast<intptr_t>(decoder) == -1)
    fail(Cause::kBadInput, "this system's iconv lacks {}; save the file as UTF-8", encoding_);
  decoder_.reset(decoder);
}

void Input::decode(const std::string& block) {
  // Nearly all of a log is ASCII, and iconv would take longer over it than the log's reader does.
  const bool is_ascii = (std::reduce(block.begin(), block.end(), 0, std::bit_or()) & 0x80) == 0;
  if (is_ascii && encoding_ == "UTF-8" && undecoded_.empty() && !buffer_.empty()) return append(block);

  undecoded_ += block;
  std::string text(undecoded_.size() * 3 / 2, '\0');  // Two bytes of UTF-16 become at most three.
  char* from = undecoded_.data();
  char* to = text.data();
  size_t unread = undecoded_.size();
  size_t room = text.size();
  const bool illegal = iconv(decoder_.get(), &from, &unread, &to, &room) == SIZE_MAX && errno == EILSEQ;
  text.resize(text.size() - room);
  undecoded_.erase(0, undecoded_.size() - unread);

  if (line_ == 1 && buffer_.empty() && text.find('\0') < 1024) {
    fail(Cause::kBadInput,
         "it is not text in UTF-8, or in UTF-16 with a byte-order mark; convert or unpack it");
  }
  append(text);
  if (illegal || (ended_ && !cut_short_ && unread > 0)) {
    fail(Cause::kBadInput, "it is not text in {}: line {} has {}; save it as UTF-8, or unpack it", encoding_,
         line_ + std::ranges::count(buffer_, '\n'), in_quotes(undecoded_.substr(0, 8)));
  }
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
      if (!decoder_) choose_decoder(block);
      decode(block);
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

std::string read_text(const std::string& path) {
  Input input(path);
  std::string text;
  for (std::string_view next = input.peek(); !next.empty(); next = input.peek()) {
    text += next;
    input.skip(next.size());
  }
  return text;
}

}  // namespace tilehound::sources
