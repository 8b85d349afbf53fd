// tilehound_options, checked.
#pragma once

#include <tilehound/tilehound.h>

#include <optional>
#include <string>

#include "ops/objective.hpp"

namespace tilehound::runtime {

enum class CompilePolicy { kSync, kBackground, kOff };

// What is left open depends on the environment, or on whether the file is a pack.
struct Options {
  std::optional<std::string> path;
  int gpu = 0;
  Mode mode = Mode::kMixed;
  std::optional<CompilePolicy> compile;
  std::optional<bool> cublaslt;
  tilehound_warning_callback on_warning = nullptr;
  void* user_data = nullptr;
  Constraints constraints;
};

Options read_options(const tilehound_options* given);

}  // namespace tilehound::runtime
