#include "jit/cache.hpp"

#include <mutex>

#include "base/error.hpp"
#include "base/files.hpp"
#include "base/hash.hpp"
#include "jit/compiler.hpp"

namespace tilehound::jit {
namespace {

// An entry is a checksum, then the encoded result. The checksum covers the key, so it also exposes an entry
// that is under the wrong name. A new format takes a new folder.
constexpr size_t kChecksumDigits = 32;

std::filesystem::path entry_path(const std::string& key) {
  return cache_folder() / "kernels-v1" / key.substr(0, 2) / key.substr(2);
}

struct CacheWarning {
  std::mutex mutex;
  std::string text;
};

CacheWarning& latest_warning() {
  static CacheWarning warning;
  return warning;
}

}  // namespace

std::optional<Compiled> read_cached(const std::string& key) try {
  const std::string entry = read_file(entry_path(key));
  if (entry.size() <= kChecksumDigits) return std::nullopt;
  const std::string body = entry.substr(kChecksumDigits);
  if (!entry.starts_with(content_hash(key + body))) return std::nullopt;
  return decode_compiled(body);
} catch (const Error&) {
  return std::nullopt;
}

void write_cached(const std::string& key, const Compiled& compiled) try {
  if (compiled.kind == Compiled::Kind::kFailed) return;
  const std::string body = encode(compiled);
  write_file_atomically(entry_path(key), content_hash(key + body) + body);
} catch (const Error& error) {
  const std::lock_guard lock(latest_warning().mutex);
  latest_warning().text = formatted(
      "compiled kernels are not being kept ({}); set XDG_CACHE_HOME to a writable folder", error.what());
}

std::string cache_warning() {
  const std::lock_guard lock(latest_warning().mutex);
  return latest_warning().text;
}

CubinPtr compile(const Program& program) {
  const Job job = make_job(program);
  const std::string key = job_key(job);
  if (std::optional<Compiled> cached = read_cached(key)) return cubin_of(std::move(*cached));
  Compiled compiled = run_nvrtc(job);
  write_cached(key, compiled);
  return cubin_of(std::move(compiled));
}

bool is_cached(const Program& program) try {
  std::error_code ignored;
  return std::filesystem::exists(entry_path(job_key(make_job(program))), ignored);
} catch (const Error&) {
  return false;
}

CubinPtr compile_afresh(const Program& program, std::string& log) {
  const Job job = make_job(program);
  Compiled compiled = run_nvrtc(job);
  write_cached(job_key(job), compiled);
  log = compiled.log;
  return cubin_of(std::move(compiled));
}

}  // namespace tilehound::jit
