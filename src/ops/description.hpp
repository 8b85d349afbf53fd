// The launch description that every kernel holds in its cubin.
#pragma once

#include <algorithm>
#include <cstring>
#include <string>

#include "base/error.hpp"
#include "jit/program.hpp"

namespace tilehound {

// A Launch begins with its version, and may have grown since it had `least_bytes`: what a kernel lacks keeps
// its default. `is_plausible` keeps a stranger's from dividing by zero or overflowing in the launcher. Needs
// no GPU. Throws Cause::kCompile.
template <class Launch>
Launch read_description(const jit::Cubin& cubin, size_t least_bytes, bool (*is_plausible)(const Launch&),
                        void (*upgrade)(std::string& bytes) = nullptr) {
  std::string bytes = jit::read_variable(cubin, "tilehound_launch").value_or("");
  if (upgrade != nullptr) upgrade(bytes);  // From an earlier version.
  Launch launch;
  if (bytes.size() < sizeof launch.version)
    fail(Cause::kCompile, "the kernel does not define tilehound_launch");
  std::memcpy(&launch, bytes.data(), std::min(bytes.size(), sizeof launch));
  if (launch.version != Launch{}.version) {
    fail(Cause::kCompile, "the kernel's launch description has version {}; this operation's has version {}",
         launch.version, Launch{}.version);
  }
  if (bytes.size() < least_bytes || bytes.size() > sizeof launch || !is_plausible(launch))
    fail(Cause::kCompile, "the kernel's launch description has a size or a count out of range");
  return launch;
}

inline bool all_within(std::initializer_list<int> values, int low, int high) {
  return std::ranges::all_of(values, [&](int value) { return value >= low && value <= high; });
}

}  // namespace tilehound
