// Describes the GPU that is present.
#include <map>
#include <mutex>

#include "base/error.hpp"
#include "gpu/device.hpp"
#include "gpu/grid_launch.hpp"

namespace tilehound::gpu {
namespace {

int device_attribute(CUdevice handle, CUdevice_attribute which) {
  int value = 0;
  check(driver().cuDeviceGetAttribute(&value, which, handle), "asking for the GPU's attributes");
  return value;
}

// Dense 16-bit FLOP for each SM and cycle. Unknown generations get a figure that errs upwards.
double flops_per_sm_cycle(int compute) {
  if (compute == 86 || compute == 89 || compute / 10 == 12 || compute < 80) return 1024;
  if (compute < 90) return 2048;
  if (compute == 90) return 4096;
  return compute <= 110 ? 8192 : 32768;
}

// The referee refuses times that beat a peak, so these must be upper bounds; and some boards run above the
// clocks that they report.
void estimate_rates(CUdevice handle, Device& device) {
  constexpr double kClockHeadroom = 1.3;
  const double sm_hertz = 1e3 * device_attribute(handle, CU_DEVICE_ATTRIBUTE_CLOCK_RATE);
  const double memory_hertz = 1e3 * device_attribute(handle, CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE);
  const double bus_bytes = device_attribute(handle, CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH) / 8.0;

  const double flops = flops_per_sm_cycle(device.compute) * device.sms * sm_hertz;
  double bandwidth = 2 * memory_hertz * bus_bytes;  // Two transfers a cycle.
  // Some integrated GPUs report no memory clock. An SM can take in 64 bytes a cycle.
  if (bandwidth == 0) bandwidth = 64.0 * device.sms * sm_hertz;
  device.peak_flops = kClockHeadroom * flops;
  device.peak_bandwidth = kClockHeadroom * bandwidth;
  device.sustained_flops = 0.75 * flops;
  device.sustained_bandwidth = 0.9 * bandwidth;
}

// A cluster must fit in one group of SMs, and the groups' sizes differ from chip to chip, so only the driver
// knows. It needs a kernel to answer for: PTX, so that NVRTC need not be installed.
void count_clusters(Device& device) {
  constexpr std::string_view kEmptyKernel =
      ".version 7.8\n.target sm_90\n.address_size 64\n.visible .entry empty() { ret; }\n";
  Module module;
  try {
    module = load_module(kEmptyKernel);
  } catch (const Error& error) {
    if (error.cause() == Cause::kOutOfMemory) throw;
    // The driver's PTX compiler is missing or switched off, so guesses have to do.
    for (int size = 2; size <= kLargestCluster; ++size) device.clusters[size] = device.sms * 7 / 8 / size;
    device.clusters[2] = device.sms / 2;
    return;
  }
  CUfunction kernel = function(module, "empty");
  check(driver().cuFuncSetAttribute(kernel, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                    device.shared_per_block),
        "reserving shared memory");
  for (int size = 2; size <= kLargestCluster; ++size) {
    const GridLaunch grid(int64_t{size} * device.sms, 128, device.shared_per_block, size, false, nullptr);
    int& count = device.clusters[size];
    if (driver().cuOccupancyMaxActiveClusters(&count, kernel, grid.get()) != CUDA_SUCCESS) count = 0;
  }
  // Unloading would wait for the caller's running kernels. The module goes with the context.
  static_cast<void>(module.release());
}

Device ask_driver(int ordinal) {
  const CUdevice handle = device_handle(ordinal);
  std::array<char, 256> name{};
  check(driver().cuDeviceGetName(name.data(), name.size() - 1, handle), "asking for the GPU's name");
  size_t memory_bytes = 0;
  check(driver().cuDeviceTotalMem(&memory_bytes, handle), "asking for the GPU's memory");

  Device device{
      .name = name.data(),
      .compute = 10 * device_attribute(handle, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                 device_attribute(handle, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
      .sms = device_attribute(handle, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
      .shared_per_block = device_attribute(handle, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
      .shared_per_sm = device_attribute(handle, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR),
      .l2_bytes = device_attribute(handle, CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE),
      .memory_bytes = static_cast<int64_t>(memory_bytes)};
  if (const Device* known = find_named_device(device.name)) {
    device.peak_flops = known->peak_flops;
    device.peak_bandwidth = known->peak_bandwidth;
    device.sustained_flops = known->sustained_flops;
    device.sustained_bandwidth = known->sustained_bandwidth;
  } else {
    estimate_rates(handle, device);
  }
  device.clusters[1] = device.sms;
  if (device_attribute(handle, CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH) != 0) {
    const Context context(ordinal);
    const InsideContext inside(context.get());
    count_clusters(device);
  }
  return device;
}

}  // namespace

Device query_device(int ordinal) {
  static std::mutex mutex;
  static std::map<int, Device> known;
  const std::lock_guard lock(mutex);
  if (!known.contains(ordinal)) known.emplace(ordinal, ask_driver(ordinal));
  return known.at(ordinal);
}

Device part_in_context(const Device& whole) {
  Device part = whole;
  part.sms = part.clusters[1] = context_sms(whole.sms);
  if (part.sms == whole.sms || whole.clusters[2] == 0) return part;
  count_clusters(part);
  for (int size = 2; size <= kLargestCluster; ++size)
    part.clusters[size] = std::min(part.clusters[size], part.sms / size);
  return part;
}

std::optional<Device> device_called(std::string_view name) {
  if (const Device* device = find_named_device(name)) return *device;
  if (!gpu_present()) return std::nullopt;
  Device own = query_device(0);
  return own.name == name ? std::optional(std::move(own)) : std::nullopt;
}

}  // namespace tilehound::gpu
