// One run of NVRTC, and the cache of its outcomes. Internal to this layer.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "jit/program.hpp"

namespace tilehound::jit {

// All that decides what NVRTC produces.
struct Job {
  std::string source;
  HeadersPtr headers;  // Never null.
  std::vector<std::string> options;
};

struct Compiled {
  // The values are stored in the cache.
  enum class Kind : char {
    kCubin = 'c',
    kRefused = 'r',  // It compiled, into code that would be slow.
    kFailed = 'f',   // The cause may be passing, such as a lack of memory, so this is never cached.
  };
  Kind kind = Kind::kFailed;
  std::string bytes;  // The image, or the reason.
  std::string log;    // With an image that comes straight from run_nvrtc.
};

// These load NVRTC, and throw Cause::kUnavailable if it is missing.
Job make_job(const Program& program);
std::string job_key(const Job& job);  // Covers the compiler too.
Compiled run_nvrtc(const Job& job, std::string* ptx = nullptr);

// Throws Cause::kCompile with the reason if there is no cubin.
CubinPtr cubin_of(Compiled compiled);

std::string encode(const Compiled& compiled);
Compiled decode_compiled(std::string_view bytes);

// The cache on disk has a file for each outcome, under its job's key. Nothing if the entry is missing,
// unreadable or damaged.
std::optional<Compiled> read_cached(const std::string& key);

// Makes room by removing the entries that were used least recently. A failure only sets cache_warning().
void write_cached(const std::string& key, const Compiled& compiled);

}  // namespace tilehound::jit
