// Where things are, in a build folder and in a bundle that was moved to another machine.
#pragma once

#include <filesystem>

namespace tilehound {

// A program that was built beside this one.
std::filesystem::path program_path(const std::filesystem::path& name);
inline std::filesystem::path cli_path() { return program_path("tilehound"); }

// Has a libcuda.so.1 that only reports the version in FAKE_CUDA_VERSION, such as 12090.
inline std::filesystem::path fake_driver_folder() { return program_path("../lib/fake-driver"); }

// By its path in the repository. A bundle has data/search/, examples/, docs/, and all under tests/ but the
// C++ sources.
std::filesystem::path source_path(const std::filesystem::path& relative);

// By its path under tests/: "sources/data/layer.csv".
inline std::filesystem::path test_data(const std::filesystem::path& relative) {
  return source_path("tests" / relative);
}

}  // namespace tilehound
