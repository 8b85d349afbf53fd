// NVRTC behind a content-keyed cache on disk.
#pragma once

#include <string>

#include "jit/program.hpp"

namespace tilehound::jit {

// Such as "NVRTC 13.0". Loads NVRTC; throws Cause::kUnavailable, with how to get it, if it is missing.
std::string compiler_version();

// Thread-safe. Throws Cause::kCompile, with the log, for a program that does not compile, that spills
// registers and may not, or whose wgmma the compiler serialised. A cache that cannot be written only costs
// time.
// With TILEHOUND_DEADLINES=1 in the environment, programs are compiled with that macro defined.
CubinPtr compile(const Program& program);

// Whether the cache has an entry for the program, which may yet prove damaged.
bool is_cached(const Program& program);

// The NVRTC library that is in use. Throws as compiler_version() does.
std::string compiler_path();

// The program's PTX, compiled afresh. Throws as compile() does.
std::string compile_to_ptx(const Program& program);

// Why a compiled kernel could not be cached, for a front end to show. Empty if that has not happened.
std::string cache_warning();

}  // namespace tilehound::jit
