#pragma once

#include "base/error.hpp"
#include "ops/problem.hpp"

namespace tilehound {

struct SourceEdit {
  const char* path;  // Among the family's headers.
  std::string_view before;
  std::string_view after;
};

// Throws if the file no longer has the text.
inline jit::Program edited_program(const Problem& problem, const Config& config, const gpu::Device& device,
                                   const SourceEdit& edit) {
  jit::Program program = problem.program(device, config);
  std::map<std::string, std::string> files(program.headers->files.begin(), program.headers->files.end());
  std::string& text = files.at(edit.path);
  const size_t place = text.find(edit.before);
  if (place == std::string::npos) fail(Cause::kBadInput, "{} has no \"{}\"", edit.path, edit.before);
  text.replace(place, edit.before.size(), edit.after);
  program.headers =
      jit::collect_headers(config.family->source_path, files, config.family->operation + "/launch.h");
  return program;
}

}  // namespace tilehound
