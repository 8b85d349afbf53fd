// Machine code, and summaries of it. A kernel has thousands of instructions, and its time goes to a few
// loops.
#pragma once

#include <string>
#include <vector>

#include "jit/program.hpp"

namespace tilehound::evolve {

// Its entry points, such as tilehound_kernel, by name.
std::vector<std::string> kernels_in(const jit::Cubin& cubin);

// By nvdisasm. Throws Cause::kUnavailable if that is missing.
std::string sass_listing(const jit::Cubin& cubin);

// The same with only an instruction, label or function name to a line. Summaries number these from 1.
using Sass = std::vector<std::string>;
Sass disassemble(const jit::Cubin& cubin);

// Each function and its loops, with their lines, registers and commonest instructions.
std::string outline(const Sass& sass);

// Of lines `first` to `last`, the matrix products, bulk copies, waits and branches. What lies between two of
// them is counted in one line.
std::string skeleton(const Sass& sass, size_t first, size_t last);

}  // namespace tilehound::evolve
