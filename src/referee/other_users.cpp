// Asks NVML who else uses the GPU.
#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "base/error.hpp"
#include "gpu/driver.hpp"
#include "referee/supervisor.hpp"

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

struct Nvml {
  int (*nvmlInit_v2)() = nullptr;
  int (*nvmlDeviceGetHandleByPciBusId_v2)(const char* bus, void** device) = nullptr;
  int (*nvmlDeviceGetComputeRunningProcesses_v3)(void* device, unsigned* count, NvmlProcess* list) = nullptr;
};

std::optional<Nvml> load_nvml() try {
  const SharedLibrary library({"libnvidia-ml.so.1"}, "");
  Nvml table;
  TILEHOUND_LOAD_ENTRY(nvmlInit_v2)
  TILEHOUND_LOAD_ENTRY(nvmlDeviceGetHandleByPciBusId_v2)
  TILEHOUND_LOAD_ENTRY(nvmlDeviceGetComputeRunningProcesses_v3)
  return table.nvmlInit_v2() == kNvmlSuccess ? std::optional(table) : std::nullopt;
} catch (const Error& error) {
  if (error.cause() != Cause::kUnavailable) throw;
  return std::nullopt;
}

}  // namespace

int count_other_users(int ordinal) {
  static const std::optional<Nvml> api = load_nvml();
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
      gpu::driver().cuDeviceGetPCIBusId(bus.data(), bus.size(), device) == CUDA_SUCCESS &&
      gpu::driver().cuDevicePrimaryCtxGetState(device, &flags, &has_context) == CUDA_SUCCESS &&
      api->nvmlDeviceGetHandleByPciBusId_v2(bus.data(), &handle) == kNvmlSuccess &&
      api->nvmlDeviceGetComputeRunningProcesses_v3(handle, &count, processes.data()) == kNvmlSuccess;
  const int ours = has_context != 0 ? 2 : 1;
  return known ? std::max(static_cast<int>(count) - ours, 0) : 0;
}

}  // namespace tilehound::referee
