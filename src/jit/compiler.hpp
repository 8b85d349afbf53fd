// NVRTC behind a content-keyed cache on disk.
#pragma once

#include <string>

#include "jit/program.hpp"

namespace tilehound::jit {

// Such as "NVRTC 13.0". Loads NVRTC; throws Cause::kUnavailable, with how to get it, if it is missing.
std::string compiler_version();

// Thread-safe. Throws Cause::kCompile, with the log, for a program that does not compile, that spills
// registers, or whose wgmma the compiler serialised. A cache that cannot be written only costs time.
CubinPtr compile(const Program& program);

}  // namespace tilehound::jit
