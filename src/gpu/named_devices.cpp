// The GPU models that can be named where nothing is measured.

#include "base/error.hpp"
#include "gpu/device.hpp"

namespace tilehound::gpu {
namespace {

struct Model {
  std::string_view short_name;
  Device device;
};

constexpr int kKiB = 1 << 10;
constexpr int64_t kMiB = 1 << 20;

// Peaks are the datasheets' rates at the highest boost clock. Only the sustained rates of the H100 and H200
// were measured; the others, and the other models' clusters, are estimates.
const std::vector<Model>& models() {
  // clang-format off
  static const std::vector<Model> table = {
    {"h100", {.name = "NVIDIA H100 80GB HBM3", .compute = 90, .sms = 132,
              .shared_per_block = 227 * kKiB, .shared_per_sm = 228 * kKiB,
              .l2_bytes = 50 * kMiB, .memory_bytes = 81559 * kMiB,
              .peak_flops = 1070e12, .peak_bandwidth = 3.35e12,
              .sustained_flops = 800e12, .sustained_bandwidth = 3.1e12,
              .clusters = {0, 132, 66, 39, 30, 22, 17, 15, 15}}},
    {"h200", {.name = "NVIDIA H200", .compute = 90, .sms = 132,
              .shared_per_block = 227 * kKiB, .shared_per_sm = 228 * kKiB,
              .l2_bytes = 60 * kMiB, .memory_bytes = 143771 * kMiB,
              .peak_flops = 1070e12, .peak_bandwidth = 4.8e12,
              .sustained_flops = 800e12, .sustained_bandwidth = 4.45e12,
              .clusters = {0, 132, 66, 39, 30, 22, 17, 15, 15}}},
    {"a100", {.name = "NVIDIA A100-SXM4-80GB", .compute = 80, .sms = 108,
              .shared_per_block = 163 * kKiB, .shared_per_sm = 164 * kKiB,
              .l2_bytes = 40 * kMiB, .memory_bytes = 81920 * kMiB,
              .peak_flops = 312e12, .peak_bandwidth = 2.039e12,
              .sustained_flops = 270e12, .sustained_bandwidth = 1.8e12,
              .clusters = {0, 108}}},
    {"a10", {.name = "NVIDIA A10", .compute = 86, .sms = 72,
             .shared_per_block = 99 * kKiB, .shared_per_sm = 100 * kKiB,
             .l2_bytes = 6 * kMiB, .memory_bytes = 23028 * kMiB,
             .peak_flops = 125e12, .peak_bandwidth = 0.6e12,
             .sustained_flops = 90e12, .sustained_bandwidth = 0.52e12,
             .clusters = {0, 72}}},
    {"l40s", {.name = "NVIDIA L40S", .compute = 89, .sms = 142,
              .shared_per_block = 99 * kKiB, .shared_per_sm = 100 * kKiB,
              .l2_bytes = 96 * kMiB, .memory_bytes = 46068 * kMiB,
              .peak_flops = 367e12, .peak_bandwidth = 0.864e12,
              .sustained_flops = 260e12, .sustained_bandwidth = 0.75e12,
              .clusters = {0, 142}}},
    {"b200", {.name = "NVIDIA B200", .compute = 100, .sms = 148,
              .shared_per_block = 227 * kKiB, .shared_per_sm = 228 * kKiB,
              .l2_bytes = 126 * kMiB, .memory_bytes = 183359 * kMiB,
              .peak_flops = 2383e12, .peak_bandwidth = 8e12,
              .sustained_flops = 1600e12, .sustained_bandwidth = 7e12,
              .clusters = {0, 148, 74, 44, 32, 24, 22, 16, 14}}},
    // Its peak is that of fp16 accumulation; fp32 accumulation has half.
    {"rtx5090", {.name = "NVIDIA GeForce RTX 5090", .compute = 120, .sms = 170,
                 .shared_per_block = 99 * kKiB, .shared_per_sm = 100 * kKiB,
                 .l2_bytes = 96 * kMiB, .memory_bytes = 32607 * kMiB,
                 .peak_flops = 419e12, .peak_bandwidth = 1.792e12,
                 .sustained_flops = 209e12, .sustained_bandwidth = 1.6e12,
                 .clusters = {0, 170, 85, 51, 38, 29, 22, 21, 16}}},
  };
  // clang-format on
  return table;
}

}  // namespace

const Device* find_named_device(std::string_view name) {
  for (const Model& model : models()) {
    if (is_one_of(lowercase(name), {model.short_name, lowercase(model.device.name)})) return &model.device;
  }
  return nullptr;
}

Device named_device(std::string_view name) {
  if (const Device* device = find_named_device(name)) return *device;
  fail(Cause::kBadInput, "unknown GPU \"{}\"; expected one of {}", name, join(device_names(), ", "));
}

std::vector<std::string> device_names() {
  return mapped(models(), [](const Model& model) { return std::string(model.short_name); });
}

// wgmma and setmaxnreg exist only in Hopper's own instruction set, "90a".
std::string architecture(const Device& device) {
  return formatted("sm_{}{}", device.compute, device.compute == 90 ? "a" : "");
}

}  // namespace tilehound::gpu
