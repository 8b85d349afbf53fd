// Stands in for NVRTC. The referee's checks are written for it alone, so `emit` has compiled them:
// check/NAME.cuh is check/NAME.cubin, beside the example.
#pragma once

#include <filesystem>

#include "jit/program.hpp"

namespace tilehound::jit {

inline CubinPtr compile(const Program& program) {
  const std::filesystem::path folder = std::filesystem::read_symlink("/proc/self/exe").parent_path();
  const std::string path = (folder / program.headers).replace_extension("cubin");
  Cubin cubin{.hash = path};
  gpu::check(gpu::driver().cuModuleLoad(&cubin.image.loaded, path.c_str()), ("loading " + path).c_str());
  return std::make_shared<const Cubin>(cubin);
}

}  // namespace tilehound::jit
