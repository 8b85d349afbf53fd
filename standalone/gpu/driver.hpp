// Stands in for tilehound's table of driver functions. They come through the CUDA runtime, so that a program
// links with no further library.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include "base/error.hpp"

namespace tilehound::gpu {

inline void check(cudaError_t result, const char* doing) {
  if (result != cudaSuccess) fail(Cause::kGpu, "{}: {}", doing, cudaGetErrorString(result));
}

inline void* driver_entry(const char* name) {
  constexpr unsigned kInterfaceVersion = 12000;
  void* entry = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &entry, kInterfaceVersion, cudaEnableDefault),
        "starting CUDA");
  if (entry == nullptr) fail(Cause::kUnavailable, "the driver lacks {}", name);
  return entry;
}

#define TILEHOUND_ENTRY(name) \
  decltype(&::name) name = reinterpret_cast<decltype(&::name)>(driver_entry(#name))

struct Driver {
  TILEHOUND_ENTRY(cuGetErrorString);
  TILEHOUND_ENTRY(cuFuncSetAttribute);
  TILEHOUND_ENTRY(cuOccupancyMaxActiveBlocksPerMultiprocessor);
  TILEHOUND_ENTRY(cuOccupancyMaxActiveClusters);
  TILEHOUND_ENTRY(cuLaunchKernelEx);
  TILEHOUND_ENTRY(cuTensorMapEncodeTiled);
  TILEHOUND_ENTRY(cuTensorMapReplaceAddress);
  TILEHOUND_ENTRY(cuMemsetD8Async);
  // Only the referee's checks need the rest.
  TILEHOUND_ENTRY(cuModuleLoad);
  TILEHOUND_ENTRY(cuModuleGetFunction);
  TILEHOUND_ENTRY(cuModuleGetGlobal);
  TILEHOUND_ENTRY(cuLaunchKernel);
  TILEHOUND_ENTRY(cuStreamSynchronize);
  TILEHOUND_ENTRY(cuMemGetInfo);
  TILEHOUND_ENTRY(cuMemHostAlloc);
  TILEHOUND_ENTRY(cuMemFreeHost);
  TILEHOUND_ENTRY(cuMemcpyDtoDAsync);
  TILEHOUND_ENTRY(cuMemcpyDtoH);
  TILEHOUND_ENTRY(cuMemcpyHtoDAsync);
};

#undef TILEHOUND_ENTRY

inline const Driver& driver() {
  static const Driver table;
  return table;
}

inline void check(CUresult result, const char* doing) {
  if (result == CUDA_SUCCESS) return;
  const char* text = nullptr;
  driver().cuGetErrorString(result, &text);
  fail(Cause::kGpu, "{}: {}", doing, text != nullptr ? text : "unknown error");
}

}  // namespace tilehound::gpu
