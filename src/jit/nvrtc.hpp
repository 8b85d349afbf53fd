// One run of NVRTC, with no cache. Internal to this layer.
#pragma once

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

}  // namespace tilehound::jit
