// Runs cublas_user, with the drop-in and without.
#pragma once

#include "../cli/program.hpp"
#include "base/files.hpp"
#include "support/paths.hpp"

namespace tilehound::dropin {

using cli::contains;
using cli::ended;
using cli::Result;
using cli::Words;

inline Words operator+(Words left, const Words& right) {
  left.insert(left.end(), right.begin(), right.end());
  return left;
}

inline std::filesystem::path library_folder() { return cli_path().parent_path().parent_path() / "lib"; }

// `libraries` is the folder with the cuBLAS that it is to get. The drop-in's own is for a path with a blank.
inline Words user_command(const std::filesystem::path& libraries, const Words& steps) {
  return Words{"LD_LIBRARY_PATH=" + libraries.string() + ":" + library_folder().string() + ":" +
                   environment("LD_LIBRARY_PATH"),
               program_path("cublas_user")} +
         steps;
}

// These take the words of env(1).
inline Result run_with_drop_in(const Words& command, const Words& options = {}) {
  return cli::run(Words{"run"} + options + Words{"--", "env"} + command);
}
inline Result run_without_drop_in(const Words& command) {
  return run_with_drop_in(Words{"-u", "LD_PRELOAD"} + command);
}

inline void expect_summary(const Result& result, const Words& lines) {
  for (const std::string& line : lines) EXPECT_TRUE(ended(result, 0, line));
}

}  // namespace tilehound::dropin
