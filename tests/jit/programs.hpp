// Small programs, and a cache of their own, for this folder's tests.
#pragma once

#include <gtest/gtest.h>

#include <cstring>

#include "base/format.hpp"
#include "jit/program.hpp"
#include "support/environment.hpp"
#include "support/temp_folder.hpp"

namespace tilehound::jit {

inline Program hopper_program(std::string source) { return {std::move(source), nullptr, "sm_90a"}; }

// value_in() gives the expression's value back, which shows whose cubin it is.
inline Program program_of(const std::string& expression) {
  return hopper_program(formatted(R"(extern "C" {{ __device__ int value = {}; }})", expression));
}
inline Program program_of(int value) { return program_of(std::to_string(value)); }

// The preprocessor would work through a trillion macros, and use ever more memory.
inline std::string endless_source() {
  std::string source = "#define M0\n";
  for (int i = 1; i <= 40; ++i) source += formatted("#define M{} M{} M{}\n", i, i - 1, i - 1);
  return source + "M40\n";
}

inline int value_in(const CubinPtr& cubin) {
  int value = 0;
  std::memcpy(&value, read_variable(*cubin, "value").value().data(), sizeof value);
  return value;
}

class WithEmptyCache : public ::testing::Test {
 protected:
  std::vector<std::filesystem::path> cached_files() const {
    std::vector<std::filesystem::path> files;
    for (const auto& entry : std::filesystem::recursive_directory_iterator(cache_.path())) {
      if (entry.is_regular_file()) files.push_back(entry.path());
    }
    return files;
  }

  const TempFolder cache_;
  const ScopedVariable variable_{"XDG_CACHE_HOME", cache_.path()};
};

}  // namespace tilehound::jit
