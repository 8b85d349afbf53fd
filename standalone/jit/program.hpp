// Stands in for a kernel that tilehound compiled at run time, with one that nvcc linked into the program.
#pragma once

#include <optional>
#include <string>

#include "gpu/handles.hpp"

namespace tilehound::jit {

struct Cubin {
  gpu::Module image;
  const void* description = nullptr;  // tilehound_launch, the only variable that a launcher reads.
  std::string config;
};

inline std::optional<std::string> read_variable(const Cubin& cubin, std::string_view /*name*/) {
  size_t size = 0;
  gpu::check(cudaGetSymbolSize(&size, cubin.description), "loading the kernel");
  std::string bytes(size, '\0');
  gpu::check(cudaMemcpyFromSymbol(bytes.data(), cubin.description, size), "reading the kernel's description");
  return bytes;
}

}  // namespace tilehound::jit
