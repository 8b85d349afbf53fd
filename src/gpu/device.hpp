// What tilehound knows about a GPU model. Ranking and compiling need only this, not the GPU itself.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace tilehound::gpu {

// Shared memory that the system takes from an SM for each block, on top of the block's own.
constexpr int kReservedSharedBytes = 1024;
constexpr int kLargestCluster = 8;

struct Device {
  std::string name;  // The driver's, such as "NVIDIA H100 80GB HBM3". Results are stored under it.
  int compute = 0;   // Compute capability: 90 for 9.0.
  int sms = 0;
  int shared_per_block = 0;  // Bytes, with opt-in.
  int shared_per_sm = 0;
  int64_t l2_bytes = 0;
  int64_t memory_bytes = 0;
  // Dense 16-bit FLOP/s and DRAM bytes/s. Nothing can beat the peaks; the sustained rates are what the best
  // kernels reach, and define "the hardware limit".
  double peak_flops = 0;
  double peak_bandwidth = 0;
  double sustained_flops = 0;
  double sustained_bandwidth = 0;
  // clusters[s]: how many clusters of s blocks run at once, when a block fills an SM. 0 where unsupported.
  std::array<int, kLargestCluster + 1> clusters{};
};

// By short name ("h100", "a100") in any letter case, or by the driver's. Throws Cause::kBadInput.
Device named_device(std::string_view name);
const Device* find_named_device(std::string_view name);  // Null instead of the error.
std::vector<std::string> device_names();

// Asks the driver. Throws Cause::kUnavailable, with the reason, if there is no such GPU.
// The first call for a GPU needs its primary context, so it is quicker while a Context exists.
Device query_device(int ordinal);

// With the SMs and clusters of the current context, which in a green one are fewer.
Device part_in_context(const Device& whole);

// By the name under which results are stored: a named device, or else this machine's first GPU.
std::optional<Device> device_called(std::string_view name);

// NVRTC's name for its instruction set: "sm_90a", "sm_80".
std::string architecture(const Device& device);

}  // namespace tilehound::gpu
