// Stands in for tilehound's modules and devices, on the CUDA runtime's current device.
#pragma once

#include <array>
#include <string_view>

#include "gpu/device.hpp"
#include "gpu/driver.hpp"

namespace tilehound::gpu {

// The __global__ functions, as the host names them.
struct Module {
  const void* kernel = nullptr;
  const void* finish = nullptr;
  const void* prepass = nullptr;
};

inline Module load_module(const Module& linked) { return linked; }

inline CUfunction function(const Module& module, std::string_view name) {
  cudaFunction_t function = nullptr;
  const void* other = name == "tilehound_prepass" ? module.prepass : module.kernel;
  check(cudaGetFuncBySymbol(&function, name == "tilehound_finish" ? module.finish : other),
        "loading the kernel");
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

}  // namespace tilehound::gpu
