#include "dropin/recorder.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "base/error.hpp"
#include "dropin/settings.hpp"

namespace tilehound::dropin {
namespace {

// Blanks keep room for a count to grow into.
constexpr size_t kCountWidth = 12;

// A lock of this kind ends with its process, and a forked child does not inherit it.
bool set_lock(int file, short type) {
  struct flock whole_file {
    .l_type = type, .l_whence = SEEK_SET
  };
  while (fcntl(file, F_SETLKW, &whole_file) != 0) {
    if (errno != EINTR) return false;
  }
  return true;
}

bool write_at(int file, std::string_view text, off_t offset) {
  errno = ENOSPC;  // A short write sets none.
  return pwrite(file, text.data(), text.size(), offset) == static_cast<ssize_t>(text.size());
}

}  // namespace

void Recorder::count(const gemm::Shape& shape) {
  const std::lock_guard lock(mutex_);
  if (failed_) return;
  const auto [place, is_new] =
      rows_.try_emplace({shape.m, shape.n, shape.k, shape.batch, gemm::hash_of_kind(shape.kind)});
  Row& row = place->second;
  if (is_new) {
    row = append_row(shape);
  } else {
    require(write_at(file_->get(), std::to_string(++row.calls), row.count_offset));
  }
}

Recorder::Row Recorder::append_row(const gemm::Shape& shape) {
  if (!file_) file_.emplace(path_, O_WRONLY | O_CREAT);
  const int file = file_->get();
  require(file >= 0 && set_lock(file, F_WRLCK));
  const off_t end = lseek(file, 0, SEEK_END);
  require(end >= 0);

  const GemmKind& kind = shape.kind;
  const std::string_view epilogue = gemm::epilogue_name(kind);
  const std::string cells =
      formatted("{}{},{},{},{},{},{},{},{},", end == 0 ? kRecordHeader : "", shape.m, shape.n, shape.k,
                shape.batch, gemm::to_string(kind.in), gemm::to_string(kind.out), gemm::layout_name(kind),
                epilogue.empty() ? "none" : epilogue);
  const bool written = write_at(file, formatted("{}{:<{}}\n", cells, 1, kCountWidth), end);
  // Half a row would spoil the next one.
  if (!written) require(ftruncate(file, end) == 0);
  require(written && set_lock(file, F_UNLCK));
  return {.count_offset = end + static_cast<off_t>(cells.size()), .calls = 1};
}

void Recorder::require(bool success) {
  if (success) return;
  const std::string reason = std::generic_category().message(errno);
  failed_ = true;
  file_.reset();  // This releases the lock too.
  fail(Cause::kStorage, "cannot write to {}: {}; recording stops here", path_, reason);
}

}  // namespace tilehound::dropin
