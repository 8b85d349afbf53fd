// What the compiler and the profiler say of a kernel, cut down to what a model can use.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "ops/problem.hpp"

namespace tilehound::evolve {

// Registers, spills and warnings.
std::string compile_digest(std::string_view log);

// Runs the kernel once under Nsight Compute, in this program started with kProfileWorkerCommand as its first
// argument; main() must then return run_profile_worker() of the others.
std::string profile_digest(const Problem& problem, const jit::Cubin& cubin, int gpu);

// Of what `ncu --csv --page raw` prints.
std::string digest_of_ncu_table(std::string_view output);

constexpr const char* kProfileWorkerCommand = "profile-worker";
int run_profile_worker(const std::vector<std::string>& arguments);

}  // namespace tilehound::evolve
