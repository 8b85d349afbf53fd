// Stands in for a kernel that tilehound compiled at run time, with one that nvcc linked into the program.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "gpu/handles.hpp"

namespace tilehound::jit {

// A program is known by its first file.
using HeadersPtr = std::string;
inline HeadersPtr collect_headers(std::string root) { return root; }

struct Program {
  std::string source;
  HeadersPtr headers;
  std::string architecture;
};

struct Cubin {
  gpu::Module image;
  const void* description = nullptr;  // tilehound_launch, the only variable that a launcher reads.
  std::string hash;
  std::string config;
};
using CubinPtr = std::shared_ptr<const Cubin>;

inline std::optional<std::string> read_variable(const Cubin& cubin, const char* name) {
  size_t size = 0;
  void* variable = nullptr;
  if (CUdeviceptr address = 0; cubin.image.loaded != nullptr) {
    gpu::check(gpu::driver().cuModuleGetGlobal(&address, &size, cubin.image.loaded, name), "loading a check");
    variable = reinterpret_cast<void*>(address);
  } else {
    gpu::check(cudaGetSymbolSize(&size, cubin.description), "loading the kernel");
    gpu::check(cudaGetSymbolAddress(&variable, cubin.description), "loading the kernel");
  }
  std::string bytes(size, '\0');
  gpu::check(cudaMemcpy(bytes.data(), variable, size, cudaMemcpyDefault), "reading the kernel's description");
  return bytes;
}

}  // namespace tilehound::jit
