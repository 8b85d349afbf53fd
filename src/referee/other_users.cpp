#include "referee/other_users.hpp"

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "base/error.hpp"
#include "gpu/driver.hpp"

namespace tilehound::referee {
namespace {

// As in nvml.h, which NVIDIA's wheels for the driver API do not carry.
struct NvmlProcess {
  unsigned pid;
  uint64_t used_memory;
  unsigned gpu_instance;
  unsigned compute_instance;
};
constexpr int kNvmlSuccess = 0;

struct CensusApi {
  TILEHOUND_DECLARE_ENTRY(cuDeviceGetPCIBusId)
  TILEHOUND_DECLARE_ENTRY(cuDevicePrimaryCtxGetState)
  int (*nvmlInit_v2)() = nullptr;
  int (*nvmlDeviceGetHandleByPciBusId_v2)(const char* bus, void** device) = nullptr;
  int (*nvmlDeviceGetComputeRunningProcesses_v3)(void* device, unsigned* count, NvmlProcess* list) = nullptr;
};

std::optional<CensusApi> load_census_api() {
  try {
    CensusApi table;
    {
      const SharedLibrary library({"libcuda.so.1"}, "");
      TILEHOUND_LOAD_ENTRY(cuDeviceGetPCIBusId)
      TILEHOUND_LOAD_ENTRY(cuDevicePrimaryCtxGetState)
    }
    const SharedLibrary library({"libnvidia-ml.so.1"}, "");
    TILEHOUND_LOAD_ENTRY(nvmlInit_v2)
    TILEHOUND_LOAD_ENTRY(nvmlDeviceGetHandleByPciBusId_v2)
    TILEHOUND_LOAD_ENTRY(nvmlDeviceGetComputeRunningProcesses_v3)
    if (table.nvmlInit_v2() == kNvmlSuccess) return table;
  } catch (const Error& error) {
    if (error.cause() != Cause::kUnavailable) throw;
  }
  return std::nullopt;
}

}  // namespace

int count_other_users(int ordinal) {
  static const std::optional<CensusApi> api = load_census_api();
  if (!api) return 0;

  CUdevice device = 0;
  std::array<char, 32> bus{};
  unsigned flags = 0;
  int has_context = 0;
  void* handle = nullptr;
  std::vector<NvmlProcess> processes(1024);
  auto count = static_cast<unsigned>(processes.size());
  const bool known =
      gpu::driver().cuDeviceGet(&device, ordinal) == CUDA_SUCCESS &&
      api->cuDeviceGetPCIBusId(bus.data(), bus.size(), device) == CUDA_SUCCESS &&
      api->cuDevicePrimaryCtxGetState(device, &flags, &has_context) == CUDA_SUCCESS &&
      api->nvmlDeviceGetHandleByPciBusId_v2(bus.data(), &handle) == kNvmlSuccess &&
      api->nvmlDeviceGetComputeRunningProcesses_v3(handle, &count, processes.data()) == kNvmlSuccess;
  const int ours = has_context != 0 ? 2 : 1;
  return known ? std::max(static_cast<int>(count) - ours, 0) : 0;
}

}  // namespace tilehound::referee
