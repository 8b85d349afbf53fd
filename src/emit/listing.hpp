// A kernel's code, for people to read.
#pragma once

#include <string>

#include "jit/program.hpp"

namespace tilehound::emit {

// One translation unit: the program, with each header in the place where it is first included.
std::string source_listing(const jit::Program& program);

// By nvdisasm. Throws Cause::kUnavailable if that is missing.
std::string sass_listing(const jit::Cubin& cubin);

}  // namespace tilehound::emit
