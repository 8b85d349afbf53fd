// A CUDA driver for an H100 that runs nothing. Launches are noted, memory reads as zeros, and whatever is
// timed takes a millisecond. So the host's side of a call can be tested without a GPU.
#pragma once

#include <cuda.h>

#include <array>
#include <cstddef>
#include <string_view>

#include "support/environment.hpp"

namespace tilehound {

struct FakeGpu {
  static constexpr int kSms = 132;
  static constexpr int kGreenSms = 16;

  struct Launch {
    std::string_view kernel;
    CUcontext loaded_in = nullptr;
    CUcontext runs_in = nullptr;
    unsigned blocks = 0;
    bool dependent = false;                  // It may start before the previous kernel has ended.
    std::array<std::byte, 1024> argument{};  // The first `argument_bytes` of its first.
  };

  CUcontext green_context = nullptr;
  CUcontext tiny_context = nullptr;  // A green one with room for no cluster of more than two blocks.
  CUresult green_stream_query = CUDA_SUCCESS;  // What cuStreamGetCtx gives for a green context's stream.
  CUresult loading = CUDA_SUCCESS;             // What loading a cubin gives.
  size_t argument_bytes = 0;
  // Of cuLaunchKernelEx, which is for candidates. Not thread-safe.
  size_t launched = 0;
  std::array<Launch, 8> launches;  // The first ones.
};

// Loads it into this process, which must not have opened another driver.
FakeGpu& fake_gpu();

// For the programs that this process starts.
ScopedVariable put_fake_gpu_on_path();

}  // namespace tilehound
