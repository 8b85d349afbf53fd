// A kernel as one listing, or as a folder of source files that nvcc builds with nothing else.
//
// The kernel's headers and the operation's launcher are the very files that tilehound itself uses. What is
// written around them comes from standalone/templates/, where @name@ stands for a value.
#pragma once

#include <map>
#include <string>

#include "jit/program.hpp"
#include "ops/problem.hpp"

namespace tilehound::emit {

struct Request {
  const Problem& problem;
  const Target& target;
  const Config& config;
  const jit::Cubin& cubin;  // Of the config.
  double tuned_us = 0;      // 0 if it was not measured.
};

// By their paths in the folder.
using Files = std::map<std::string, std::string>;

// A C++ identifier, and a folder's name: "gemm_16x4096x4096_f16_tn".
std::string name_of(const Problem& problem);

// Throws Cause::kUnavailable for an operation that has no folder under standalone/templates/.
Files standalone_files(const Request& request);

// Where the example runs the referee's own checks, their kernels, by the paths that the cubins are to have in
// the folder. They are those that the host code among `files` names.
using Programs = std::map<std::string, jit::Program>;
Programs check_programs(const Request& request, const Files& files);

// standalone/, and the launchers' sources by their paths under src/. Embedded at build time.
const Files& embedded_sources();

// One translation unit: the program, with each header in the place where it is first included.
std::string source_listing(const jit::Program& program);

}  // namespace tilehound::emit
