// Stands in for tilehound's modules, devices and memory, on the CUDA runtime's current device.
#pragma once

#include <array>
#include <map>
#include <memory>
#include <string>

#include "gpu/device.hpp"
#include "gpu/driver.hpp"

namespace tilehound::gpu {

// The __global__ functions that nvcc linked, by the names that a launcher asks for. Or else a loaded cubin.
struct Module {
  std::map<std::string, const void*> linked;
  CUmodule loaded = nullptr;

  explicit operator bool() const { return loaded != nullptr || !linked.empty(); }
};

inline Module load_module(const Module& module) { return module; }

inline CUfunction function(const Module& module, const char* name) {
  CUfunction function = nullptr;
  if (module.loaded != nullptr) {
    check(driver().cuModuleGetFunction(&function, module.loaded, name), "loading a check");
  } else if (module.linked.contains(name)) {
    check(cudaGetFuncBySymbol(&function, module.linked.at(name)), "loading the kernel");
  } else {
    fail(Cause::kCompile, "kernel.cu does not list {}", name);
  }
  return function;
}

// `clusters` are the tuned GPU's. They only limit a grid, so on another GPU they cost time at worst.
inline Device current_device(const std::array<int, 9>& clusters) {
  int ordinal = 0;
  cudaDeviceProp properties{};
  check(cudaGetDevice(&ordinal), "finding a GPU");
  check(cudaGetDeviceProperties(&properties, ordinal), "asking for the GPU's properties");
  return {.name = properties.name,
          .compute = 10 * properties.major + properties.minor,
          .sms = properties.multiProcessorCount,
          .l2_bytes = properties.l2CacheSize,
          .clusters = clusters};
}

// Only the referee's checks need the rest.

inline Device query_device(int /*ordinal*/) { return current_device({}); }
inline std::string architecture(const Device& /*device*/) { return ""; }

struct Context {
  explicit Context(int ordinal) { check(cudaSetDevice(ordinal), "opening the GPU"); }
  void make_current() const {}
};

using Stream = std::shared_ptr<CUstream_st>;
using Memory = std::shared_ptr<std::byte>;

inline Stream make_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreate(&stream), "making a stream");
  return {stream, cudaStreamDestroy};
}

inline Memory allocate(size_t bytes) {
  void* memory = nullptr;
  check(cudaMalloc(&memory, bytes), "allocating GPU memory");
  return {static_cast<std::byte*>(memory), cudaFree};
}

inline CUdeviceptr address(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

template <class... Args>
void launch(CUfunction kernel, unsigned blocks, unsigned threads, CUstream stream, Args... arguments) {
  void* pointers[] = {&arguments..., nullptr};
  check(driver().cuLaunchKernel(kernel, blocks, 1, 1, threads, 1, 1, 0, stream, pointers, nullptr),
        "launching a check");
}

}  // namespace tilehound::gpu
